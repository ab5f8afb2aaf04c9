package backoff_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

// Whatever the scopes, their order and the cancellations: no known bucket is
// exceeded, nothing is sent inside a Retry-After, every patient caller is
// served, and nothing is left behind.
func TestAdmissionInvariantsHoldUnderRandomLoad(t *testing.T) {
	known := buckets{"a": {Burst: 1, Rate: 2}, "b": {Burst: 3, Rate: 1}, "c": {Burst: 10, Rate: 5}, "d": {Burst: 20, Window: 10 * time.Second}}
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			withLimiter(t, known, func(t *testing.T, r rig) {
				servers := map[string]*server{"unknown": {burst: 1e9}}
				for name, b := range known {
					servers[name] = &server{burst: float64(b.Burst), rate: b.Rate, window: b.Window}
				}
				var pauses sync.Map // From scope to the [2]time.Time of its latest Retry-After.
				random := rand.New(rand.NewPCG(seed, 0))
				for range 150 {
					names := []string{"a", "b", "c", "d", "unknown"}
					random.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
					names = names[:1+random.IntN(3)]
					req := in(names...)
					req.Urgent = random.IntN(3) == 0
					patience := []time.Duration{time.Second, 5 * time.Second, time.Hour, time.Hour}[random.IntN(4)]
					throttled := random.IntN(15) == 0 && !slices.Contains(names, "d")
					r.wg.Go(func() {
						ctx, cancel := context.WithTimeout(r.ctx, patience)
						defer cancel()
						called := false
						err := r.Do(ctx, req, func(context.Context) error {
							called = true
							now := time.Now()
							for _, name := range names {
								if p, ok := pauses.Load(name); ok && now.After(p.([2]time.Time)[0]) && now.Before(p.([2]time.Time)[1]) {
									t.Errorf("sent to %s inside its Retry-After", name)
								}
								if !servers[name].allow() {
									t.Errorf("exceeded bucket %s at %v", name, r.now())
								}
							}
							if !throttled {
								return nil
							}
							pauses.Store(names[0], [2]time.Time{now, now.Add(3 * time.Second)})
							return backoff.After(errThrottled, 3*time.Second)
						})
						if patience == time.Hour && !called {
							t.Errorf("a patient caller of %v got %v", names, err)
						}
					})
					time.Sleep(time.Duration(random.IntN(5)) * 100 * time.Millisecond)
				}
				r.wg.Wait()
				expectAtMost(t, "drained", r.now(), 3*time.Minute)
				time.Sleep(time.Hour)
				r.send(in(), nil)
				expect(t, "scopes", r.Scopes(), 1)
			})
		})
	}
}

// BenchmarkLimiter has 10,000 callers on 1,000 VMs wait out a pause of their
// account and then contend for the limiter.
func BenchmarkLimiter(b *testing.B) {
	const callers = 10_000
	requests := make([]backoff.Request, 1000)
	for i := range requests {
		requests[i] = in(fmt.Sprint("vm", i), "account")
	}
	for b.Loop() {
		var limiter backoff.Limiter
		limiter.Pause("account", 10*time.Millisecond)
		var wg sync.WaitGroup
		for i := range callers {
			wg.Go(func() {
				if err := limiter.Do(b.Context(), requests[i%len(requests)], func(context.Context) error { return nil }); err != nil {
					b.Error(err)
				}
			})
		}
		wg.Wait()
	}
	b.ReportMetric(float64(b.Elapsed())/float64(b.N)/callers, "ns/call")
}
