package main

import (
	"cmp"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// metricHooks returns hooks that record each cloud request. A client that writes
// would record Batch and Operation in the same way.
func metricHooks(registry prometheus.Registerer) volumes.Hooks {
	calls := prometheus.NewHistogramVec(prometheus.HistogramOpts{
		Name: "attachkit_cloud_call_duration_seconds", Help: "Cloud requests, by name and by error class.",
	}, []string{"op", "result"})
	queued := prometheus.NewCounterVec(prometheus.CounterOpts{
		Name: "attachkit_cloud_call_queued_seconds_total", Help: "Time that cloud requests waited for the limiter.",
	}, []string{"op"})
	registry.MustRegister(calls, queued)

	return volumes.Hooks{Call: func(e volumes.CallEvent) {
		result := cmp.Or(string(backoff.ClassOf(e.Err)), "ok")
		calls.WithLabelValues(e.Op, result).Observe(e.Duration.Seconds())
		queued.WithLabelValues(e.Op).Add(e.Queued.Seconds())
	}}
}
