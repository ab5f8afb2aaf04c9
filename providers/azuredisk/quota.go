package azuredisk

import (
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// A request passes ARM's bucket for the subscription, then Compute's for the
// subscription and Compute's for the resource. Each is a scope of the limiter.
// Compute's sizes vary by subscription, so they are read from replies alone.

const (
	computeRefill = time.Minute
	armRefill     = time.Second
	// A budget is short at these levels. What is left is for writes to confirm
	// themselves, and for the cluster's other controllers.
	shortForResource     = 5
	shortForSubscription = 30
)

var (
	armReads  = backoff.Bucket{Burst: 250, Rate: 25}
	armWrites = backoff.Bucket{Burst: 200, Rate: 10}
)

func scopeName(bucket, owner string) string {
	return providerName + "/" + bucket + "/" + strings.ToLower(strings.TrimPrefix(owner, "/"))
}

func (r request) subscriptionScope() string { return scopeName(r.policy, r.subscription) }

func (r request) narrowestScope() string {
	if r.resource == "" {
		return r.subscriptionScope()
	}
	return scopeName(r.policy, r.resource)
}

func (r request) armBucket() (name string, documented backoff.Bucket) {
	if r.write {
		return "writes", armWrites
	}
	return "reads", armReads
}

func (r request) armScope() string {
	name, _ := r.armBucket()
	return scopeName(name, r.subscription)
}

func (s session) call(r request) volumes.Call {
	call := volumes.Call{Op: r.op, Node: r.node}
	if r.resource != "" {
		call.Scopes = append(call.Scopes, backoff.Scope{Name: r.narrowestScope()})
	}
	gateway := backoff.Scope{Name: r.armScope()}
	_, gateway.Bucket = r.armBucket()
	if burst, ok := s.armBursts.get(gateway.Name); ok {
		gateway.Bucket.Rate *= float64(burst) / float64(gateway.Bucket.Burst)
		gateway.Bucket.Burst = burst
	}
	call.Scopes = append(call.Scopes, backoff.Scope{Name: r.subscriptionScope()}, gateway)
	return call
}

// budget is one entry of the x-ms-ratelimit-remaining-resource header.
type budget struct {
	perResource bool
	left        int
}

// budgets skips the entries that are not buckets, such as VmssQueuedVMOperations,
// which is zero on healthy replies.
func budgets(header http.Header) []budget {
	var found []budget
	for _, line := range header.Values("x-ms-ratelimit-remaining-resource") {
		for entry := range strings.SplitSeq(line, ",") {
			name, count, _ := strings.Cut(entry, ";")
			left, err := strconv.Atoi(strings.TrimSpace(count))
			if perResource := strings.HasSuffix(name, "Resource"); err == nil && (perResource || strings.HasSuffix(name, "SubscriptionMaximum")) {
				found = append(found, budget{perResource, left})
			}
		}
	}
	return found
}

// noteBudgets pauses the buckets that a reply says are empty, until they are
// sure to have been refilled.
func (s session) noteBudgets(r request, header http.Header) {
	for _, b := range budgets(header) {
		scope, short := r.subscriptionScope(), shortForSubscription
		if b.perResource {
			scope, short = r.narrowestScope(), shortForResource
		}
		if b.left <= short {
			s.shortBudgets.put(scope, true, computeRefill)
		}
		if b.left <= 0 {
			s.gate.Pause(scope, computeRefill)
		}
	}
	name, documented := r.armBucket()
	if left, err := strconv.Atoi(header.Get("x-ms-ratelimit-remaining-subscription-global-" + name)); err == nil && left <= 0 {
		s.gate.Pause(r.armScope(), armRefill)
	}
	left, err := strconv.Atoi(header.Get("x-ms-ratelimit-remaining-subscription-" + name))
	if err != nil {
		return
	}
	if left <= 0 {
		s.gate.Pause(r.armScope(), armRefill)
	}
	if known, _ := s.armBursts.get(r.armScope()); left >= max(known, documented.Burst) {
		s.armBursts.put(r.armScope(), left, time.Hour)
	}
}

// short reports whether a recent reply showed little left in one of r's buckets.
func (s session) short(r request) bool {
	narrow, _ := s.shortBudgets.get(r.narrowestScope())
	wide, _ := s.shortBudgets.get(r.subscriptionScope())
	return narrow || wide
}

// throttledScope returns the bucket that a 429 blames, or else the narrowest.
func throttledScope(r request, body errorBody, header http.Header) string {
	if strings.HasSuffix(body.Code, "RequestsThrottled") {
		return r.armScope()
	}
	for _, detail := range body.Details {
		switch {
		case strings.HasSuffix(detail.Target, "Resource"):
			return r.narrowestScope()
		case detail.Code == "TooManyRequests" && detail.Target != "":
			return r.subscriptionScope()
		}
	}
	for _, b := range budgets(header) {
		if b.left <= 0 && !b.perResource {
			return r.subscriptionScope()
		}
	}
	return r.narrowestScope()
}

// retryAfter reads a reply's delay headers, in the SDK's order.
func retryAfter(header http.Header) (time.Duration, bool) {
	for _, name := range []string{"retry-after-ms", "x-ms-retry-after-ms"} {
		if ms, err := strconv.ParseUint(header.Get(name), 10, 31); err == nil {
			return time.Duration(ms) * time.Millisecond, true
		}
	}
	text := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(text, 10, 31); err == nil {
		return time.Duration(seconds) * time.Second, true
	}
	if at, err := http.ParseTime(text); err == nil {
		return max(time.Until(at), 0), true
	}
	return 0, false
}
