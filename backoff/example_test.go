package backoff_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

func ExampleMark() {
	err := backoff.After(backoff.Mark(errors.New("too many requests"), backoff.Throttled), time.Minute)
	err = fmt.Errorf("attach: %w", err)

	after, _ := backoff.RetryAfter(err)
	fmt.Println(err, backoff.ClassOf(err), after)
	// Output: attach: too many requests throttled 1m0s
}

func ExamplePolicy_Delay() {
	policy := backoff.Policy{ByClass: map[backoff.Class]backoff.Curve{
		backoff.Conflict: {Initial: 100 * time.Millisecond, Max: time.Second, Jitter: backoff.NoJitter},
	}}
	err := backoff.Mark(errors.New("operation pending"), backoff.Conflict)
	fmt.Println(policy.Delay(err, 1), policy.Delay(err, 2), policy.Delay(err, 10))
	// Output: 100ms 200ms 1s
}

func ExampleRetry() {
	calls := 0
	update := func(context.Context) error {
		if calls++; calls == 1 {
			return backoff.Mark(errors.New("operation pending"), backoff.Conflict)
		}
		return nil
	}

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	err := backoff.Retry(ctx, backoff.Policy{}, update)

	fmt.Println(calls, err)
	// Output: 2 <nil>
}

func ExampleLimiter_Do() {
	ctx := context.Background()
	updateVM := func(context.Context) error {
		err := backoff.Mark(errors.New("429 for this VM"), backoff.Throttled)
		return backoff.InScope(backoff.After(err, 10*time.Minute), "vm-1")
	}

	limiter, err := backoff.NewLimiter(nil)
	if err != nil {
		log.Fatal(err)
	}
	req := backoff.Request{
		Scopes: []backoff.Scope{
			{Name: "vm-1"},
			{Name: "writes", Bucket: backoff.Bucket{Burst: 200, Rate: 10}},
		},
		MaxPause: 30 * time.Second,
	}
	err = limiter.Do(ctx, req, updateVM)

	fmt.Println(err)
	fmt.Println(limiter.Do(ctx, req, updateVM))
	fmt.Println("other VMs wait", limiter.Cooldown(backoff.Scope{Name: "writes"}))
	// Output:
	// 429 for this VM
	// not sent: waiting for the rate limit on vm-1 to clear
	// other VMs wait 0s
}
