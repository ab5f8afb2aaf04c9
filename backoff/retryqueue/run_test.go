package retryqueue_test

import (
	"context"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/util/workqueue"
)

func TestRunRetriesOnAllItsWorkers(t *testing.T) {
	withQueue(t, options{}, func(t *testing.T, q fixture) {
		for i := range 8 {
			q.Add(strconv.Itoa(i))
		}
		var failed sync.Map
		var done atomic.Int32
		start := time.Now()
		err := q.Run(t.Context(), 4, func(_ context.Context, key string) error {
			time.Sleep(time.Second)
			if _, again := failed.LoadOrStore(key, true); !again {
				return errBoom
			}
			if done.Add(1) == 8 {
				q.ShutDown()
			}
			return nil
		})
		if err != nil || time.Since(start) != 4*time.Second {
			t.Errorf("Run = %v after %v, want 16 attempts on 4 workers in 4s", err, time.Since(start))
		}
	})
}

func TestRunDrains(t *testing.T) {
	for work, want := range map[time.Duration]time.Duration{5 * time.Second: 5 * time.Second, time.Hour: 11 * time.Second} {
		withQueue(t, options{DrainTimeout: 10 * time.Second}, func(t *testing.T, q fixture) {
			q.Add("running")
			q.Add("not started")
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			start, calls := time.Now(), 0
			err := q.Run(ctx, 1, func(ctx context.Context, _ string) error {
				calls++
				select {
				case <-ctx.Done():
				case <-time.After(work):
				}
				return ctx.Err()
			})
			if err != nil || calls != 1 || time.Since(start) != want || !q.ShuttingDown() {
				t.Errorf("Run = %v after %v and %d calls, want %v and 1", err, time.Since(start), calls, want)
			}
		})
	}
}

func TestRunRejectsBadArguments(t *testing.T) {
	withQueue(t, options{}, func(t *testing.T, q fixture) {
		if q.Run(t.Context(), 0, func(context.Context, string) error { return nil }) == nil {
			t.Error("accepted zero workers")
		}
		if q.Run(t.Context(), 1, nil) == nil {
			t.Error("accepted a nil handler")
		}
	})
}

// metrics sums everything that is reported, by metric and queue name.
type metrics struct {
	mu     sync.Mutex
	values map[string]float64
}

type metric struct {
	all  *metrics
	name string
}

func (m metric) Inc()          { m.Observe(1) }
func (m metric) Dec()          { m.Observe(-1) }
func (m metric) Set(v float64) { m.Observe(v) }
func (m metric) Observe(v float64) {
	m.all.mu.Lock()
	defer m.all.mu.Unlock()
	m.all.values[m.name] += v
}

func (m *metrics) NewDepthMetric(name string) workqueue.GaugeMetric {
	return metric{m, name + " depth"}
}
func (m *metrics) NewAddsMetric(name string) workqueue.CounterMetric {
	return metric{m, name + " adds"}
}
func (m *metrics) NewRetriesMetric(name string) workqueue.CounterMetric {
	return metric{m, name + " retries"}
}

func (m *metrics) NewLatencyMetric(name string) workqueue.HistogramMetric {
	return metric{m, name + " latency"}
}

func (m *metrics) NewWorkDurationMetric(name string) workqueue.HistogramMetric {
	return metric{m, name + " work"}
}

func (m *metrics) NewUnfinishedWorkSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return metric{m, name + " unfinished"}
}

func (m *metrics) NewLongestRunningProcessorSecondsMetric(name string) workqueue.SettableGaugeMetric {
	return metric{m, name + " longest"}
}

// The global provider can be set only once in a process.
var globalMetrics = &metrics{}

func TestStandardMetrics(t *testing.T) {
	workqueue.SetProvider(globalMetrics)
	own := &metrics{}
	for got, opts := range map[*metrics]options{globalMetrics: {Name: "q"}, own: {Name: "q", MetricsProvider: own}} {
		got.values = map[string]float64{}
		withQueue(t, opts, func(_ *testing.T, q fixture) {
			q.Add(key)
			time.Sleep(250 * time.Millisecond)
			q.getAfter(0)
			time.Sleep(500 * time.Millisecond)
			q.Add(key)
			q.Finish(key, errBoom)
			q.getAfter(time.Second)
			q.Finish(key, nil)
			q.Add("waiting")
			q.ShutDown()
			time.Sleep(time.Second) // workqueue's metrics loop ends at its next tick.
		})
		for name, want := range map[string]float64{
			"q depth": 1, "q adds": 3, "q retries": 1, "q latency": 0.25, "q work": 0.5, "q unfinished": 0.25, "q longest": 0.25,
		} {
			if got.values[name] != want {
				t.Errorf("%s = %v, want %v", name, got.values[name], want)
			}
		}
	}
}
