package retryqueue_test

import (
	"fmt"
	"math"
	"runtime"
	"testing"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/retryqueue"
)

type queue = workqueue.TypedRateLimitingInterface[string]

func newWorkqueue(start, limit time.Duration) queue {
	return workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](start, limit))
}

func newQueue(start, limit time.Duration) *retryqueue.Queue[string] {
	return retryqueue.New(&retryqueue.Options[string]{
		Policy: backoff.Policy{Default: backoff.Curve{Initial: start, Max: limit}},
	})
}

func bySize(b *testing.B, run func(b *testing.B, keys []string)) {
	for _, n := range []int{1e4, 1e5, 1e6} {
		b.Run(fmt.Sprintf("keys=%d", n), func(b *testing.B) {
			keys := make([]string, n)
			for i := range keys {
				keys[i] = fmt.Sprintf("namespace/object-%d", i)
			}
			run(b, keys)
		})
	}
}

// BenchmarkAddGetDone alternates the two queues and keeps the best round of
// each, which is the one that other load disturbed least.
func BenchmarkAddGetDone(b *testing.B) {
	bySize(b, func(b *testing.B, keys []string) {
		nanosPerKey := func(q queue) float64 {
			defer q.ShutDown()
			runtime.GC()
			start := timeUsed()
			for _, key := range keys {
				q.Add(key)
			}
			for range keys {
				key, _ := q.Get()
				q.Done(key)
			}
			return float64(timeUsed()-start) / float64(len(keys))
		}
		ours, theirs := math.Inf(1), math.Inf(1)
		for b.Loop() {
			ours = min(ours, nanosPerKey(newQueue(time.Second, time.Minute)))
			theirs = min(theirs, nanosPerKey(newWorkqueue(time.Second, time.Minute)))
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(ours, "ns/key")
		b.ReportMetric(theirs, "workqueue-ns/key")
		b.ReportMetric(ours/theirs, "x-workqueue")
	})
}

// BenchmarkWaitingKey measures the live heap of keys that have failed once and
// been added again. The keys and the error belong to the caller and do not count.
func BenchmarkWaitingKey(b *testing.B) {
	bySize(b, func(b *testing.B, keys []string) {
		bytesPerKey := func(q queue) float64 {
			defer q.ShutDown()
			before := liveHeap()
			for _, key := range keys {
				q.Add(key)
			}
			for range keys {
				key, _ := q.Get()
				q.AddRateLimited(key)
				q.Done(key)
			}
			for _, key := range keys {
				q.Add(key)
			}
			return (liveHeap() - before) / float64(len(keys))
		}
		var ours, theirs float64
		for b.Loop() {
			ours = max(ours, bytesPerKey(newQueue(time.Hour, time.Hour)))
			theirs = max(theirs, bytesPerKey(newWorkqueue(time.Hour, time.Hour)))
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(ours, "B/key")
		b.ReportMetric(theirs, "workqueue-B/key")
		if ours > 250 {
			b.Errorf("%.0f bytes per waiting key, want at most 250", ours)
		}
	})
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // The first only empties pools and retires stopped timers.
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}
