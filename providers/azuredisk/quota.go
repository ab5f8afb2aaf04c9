package azuredisk

import (
	"cmp"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// A request passes ARM's bucket for the subscription, then Compute's for the
// subscription and Compute's for the resource. Each is a scope of the limiter.
// Compute's sizes vary by subscription, so what is left is read from replies.

// Compute's buckets refill once a minute. These are their documented sizes and refills. See
// https://learn.microsoft.com/azure/virtual-machines/compute-throttling-limits.
const (
	computeRefill               = time.Minute
	vmWriteBurst, vmWriteRefill = 12, 4
	vmReadBurst, vmReadRefill   = 36, 12
	scaleSetListRefill          = 10 // Of a bucket of 30.
)

// ARM's buckets refill every second. See
// https://learn.microsoft.com/azure/azure-resource-manager/management/request-limits-and-throttling.
const armRefill = time.Second

var (
	armReads   = backoff.Bucket{Burst: 250, Rate: 25}
	armWrites  = backoff.Bucket{Burst: 200, Rate: 10}
	armDeletes = backoff.Bucket{Burst: 200, Rate: 10}
)

// A budget is low at these levels. What is left is for the cluster's other controllers.
const (
	// lowForResource is half of a scale set's refill, and enough for a write to confirm itself.
	lowForResource = 5
	// lowForSubscription is one list of each of 30 scale sets, which is an autoscaler's pass.
	lowForSubscription = 30
	// lowForDiskLists is half of the 240 lists in 3 minutes (and 1,920 in 30) that Azure's headers show in
	// https://github.com/Azure/azure-cli/tree/dev/src/azure-cli/azure/cli/command_modules/vm/tests/latest/recordings.
	// Backups and other clusters share them, and have no other way to find disks.
	lowForDiskLists = 120
)

// quotas is what replies have said of the buckets, by limiter scope.
type quotas struct {
	budgets driverkit.Cache[string, budget]
}

// scopes returns the buckets that a request draws on, narrowest first.
func (q *quotas) scopes(r request) (scopes []backoff.Scope) {
	if r.resource != "" {
		scopes = append(scopes, backoff.Scope{Name: r.narrowestScope()})
	}
	gateway := backoff.Scope{Name: r.armScope()}
	_, gateway.Bucket = r.armBucket()
	return append(scopes, backoff.Scope{Name: r.subscriptionScope()}, gateway)
}

func (s session) call(r request) volumes.Call {
	return volumes.Call{Op: r.op, Node: r.node, Scopes: s.scopes(r)}
}

// budget is one entry of the x-ms-ratelimit-remaining-resource header.
type budget struct {
	perResource bool
	left        int
	seen        time.Time
}

// subscriptionBucket matches the names of Compute's buckets for a subscription. Disks still
// have the older kind, such as HighCostGet3Min and HighCostGet30Min.
var subscriptionBucket = regexp.MustCompile(`(SubscriptionMaximum|\dMin)$`)

// budgets skips the entries that are not buckets, such as VmssQueuedVMOperations,
// which is zero on healthy replies.
func budgets(header http.Header) []budget {
	var found []budget
	for _, line := range header.Values("x-ms-ratelimit-remaining-resource") {
		for entry := range strings.SplitSeq(line, ",") {
			name, count, _ := strings.Cut(entry, ";")
			left, err := strconv.Atoi(strings.TrimSpace(count))
			perResource := strings.HasSuffix(name, "Resource")
			isBucket := perResource || subscriptionBucket.MatchString(name)
			if isBucket && err == nil {
				found = append(found, budget{perResource, max(left, 0), time.Now()})
			}
		}
	}
	return found
}

// noteBudgets pauses the buckets that a reply says are empty, until they are
// sure to have been refilled. Where two buckets have one scope, the tighter counts.
func (q *quotas) noteBudgets(r request, reply *http.Response, pause func(scope string, d time.Duration)) {
	if reply == nil || reply.StatusCode == http.StatusTooManyRequests { // A throttle has its own Retry-After.
		return
	}
	header := reply.Header
	tightest := map[string]budget{}
	for _, b := range budgets(header) {
		scope := r.subscriptionScope()
		if b.perResource {
			scope = r.narrowestScope()
		}
		if other, seen := tightest[scope]; !seen || b.left < other.left {
			tightest[scope] = b
		}
	}
	for scope, b := range tightest {
		q.budgets.Put(scope, b, computeRefill)
		if b.left <= 0 {
			pause(scope, computeRefill)
		}
	}
	name, _ := r.armBucket()
	for _, bucket := range []string{name, "global-" + name} {
		if left, err := strconv.Atoi(header.Get("x-ms-ratelimit-remaining-subscription-" + bucket)); err == nil && left <= 0 {
			pause(r.armScope(), armRefill)
		}
	}
}

// nearlyEmpty reports whether to spare one of r's buckets, which a recent reply showed
// nearly empty. The moment of the refill is not known, so the last few calls are
// spread over the minute, and one of them finds it.
func (s session) nearlyEmpty(r request) bool {
	narrow, known := s.budgets.Get(r.narrowestScope())
	low := known && narrow.perResource && narrow.left <= lowForResource
	if low && time.Since(narrow.seen) < computeRefill/time.Duration(max(narrow.left, 1)) {
		return true
	}
	wide, known := s.budgets.Get(r.subscriptionScope())
	return known && wide.left <= cmp.Or(r.reserve, lowForSubscription)
}

// readsScarce reports that most of ARM's budget for a subscription's reads is spent.
func (s session) readsScarce(subscription string) bool {
	return s.gate.Headroom(s.call(request{subscription: subscription})) < 0.5
}

// nextLook returns when a VM that is being waited for should next be read. A forced detach needs
// a read, as does an operator in another process, so a wait must never empty the VM's bucket. The
// gap is nothing while that is full, the refill's pace when it is half full, and ever longer below
// that. So however many processes wait, together they settle at the refill's pace.
func (q *quotas) nextLook(vm vmRef) time.Time {
	b, _ := q.budgets.Get(vm.getRequest().narrowestScope())
	spent := time.Duration(max(vmReadBurst-b.left, 0))
	gap := computeRefill / vmReadRefill * spent / time.Duration(max(b.left, 1))
	return b.seen.Add(min(gap, computeRefill))
}

// nextWrite returns when a VM should next be written to. As its bucket empties, the
// gap between writes grows, so each takes more changes. The last few go at the
// refill's pace, so that it comes before the bucket is empty.
func (s session) nextWrite(r request) time.Time {
	b, _ := s.budgets.Get(r.narrowestScope())
	spent := float64(max(vmWriteBurst-b.left, 0)) / vmWriteBurst
	if b.left <= vmWriteRefill+1 {
		spent = 1
	}
	return b.seen.Add(time.Duration(spent * spent * float64(computeRefill/vmWriteRefill)))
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

// delayHeaders give a delay in milliseconds, and outrank Retry-After, as in the SDK. See
// https://github.com/Azure/azure-sdk-for-go/blob/sdk/azcore/v1.22.0/sdk/azcore/internal/shared/shared.go.
var delayHeaders = []string{"retry-after-ms", "x-ms-retry-after-ms"}
