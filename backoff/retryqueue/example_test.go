package retryqueue_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/kubeclass"
	"github.com/attachkit/attachkit/backoff/retryqueue"
)

// A controller that changes only its constructor stops spinning.
func ExampleNew() {
	var queue workqueue.TypedRateLimitingInterface[string] = retryqueue.New[string](nil)
	defer queue.ShutDown()

	queue.Add("pv-1")
	key, _ := queue.Get()
	queue.AddRateLimited(key) // The attempt failed,
	queue.Add(key)            // and writing that to the status caused an event.
	queue.Done(key)
	fmt.Println("ready:", queue.Len())
	// Output: ready: 0
}

func ExampleQueue_Finish() {
	reconcile := func(string) error { return backoff.Mark(errors.New("no free slot"), backoff.Blocked) }
	queue := retryqueue.New(&retryqueue.Options[string]{
		Classifiers: []retryqueue.Classifier{kubeclass.Classify},
		OnFailure: func(key string, hold retryqueue.Hold) {
			fmt.Printf("%s is %s: %v\n", key, hold.Class, hold.Err)
		},
	})
	defer queue.ShutDown()
	queue.Add("pv-1")

	key, shutdown := queue.Get()
	if shutdown {
		return
	}
	queue.Finish(key, reconcile(key))

	queue.AddNow(key) // A slot was freed.
	fmt.Println("ready:", queue.Len())
	// Output:
	// pv-1 is blocked: no free slot
	// ready: 1
}

func ExampleOptions_fingerprint() {
	type object struct {
		UID               string
		Generation        int64
		DeletionTimestamp *time.Time
	}
	cache := map[string]*object{"pv-1": {UID: "a", Generation: 1}}
	queue := retryqueue.New(&retryqueue.Options[string]{
		Fingerprint: func(key string) string {
			obj, ok := cache[key]
			if !ok {
				return "gone"
			}
			return fmt.Sprint(obj.UID, "/", obj.Generation, obj.DeletionTimestamp != nil)
		},
	})
	defer queue.ShutDown()
	queue.Add("pv-1")
	key, _ := queue.Get()
	queue.Finish(key, backoff.Mark(errors.New("bad spec"), backoff.Permanent))

	queue.Add(key)
	fmt.Println("ready after a resync:", queue.Len())
	cache[key].Generation++
	queue.Add(key)
	fmt.Println("ready after an edit:", queue.Len())
	// Output:
	// ready after a resync: 0
	// ready after an edit: 1
}

func ExampleQueue_Run() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	queue := retryqueue.New[string](nil)
	queue.Add("pv-1")
	reconcile := func(_ context.Context, key string) error {
		if queue.NumRequeues(key) == 0 {
			return backoff.Mark(errors.New("volume is busy"), backoff.Conflict)
		}
		fmt.Println(key, "succeeded on retry", queue.NumRequeues(key))
		stop()
		return nil
	}

	if err := queue.Run(ctx, 10, reconcile); err != nil {
		log.Print(err)
	}
	// Output: pv-1 succeeded on retry 1
}

func ExampleAddFlags() {
	flags := flag.NewFlagSet("controller", flag.ExitOnError)
	args := []string{"--retry-interval-max=2m", "--retry-interval-class=conflict=100ms:10s"}

	var policy backoff.Policy
	retryqueue.AddFlags(flags, &policy)
	if err := errors.Join(flags.Parse(args), policy.Validate()); err != nil {
		log.Fatal(err)
	}

	for _, class := range []backoff.Class{backoff.Transient, backoff.Conflict, backoff.Permanent} {
		fmt.Println(class, policy.Curve(class).Initial, policy.Curve(class).Max)
	}
	// Output:
	// transient 1s 2m0s
	// conflict 100ms 10s
	// permanent 10m0s 1h0m0s
}
