package azuredisk

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v7"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/providers/driverkit"
	"github.com/attachkit/attachkit/volumes"
)

// pollers has one poller for each kind of wait, since they take different times.
type pollers struct {
	attach, detach driverkit.Poller
	// outside is for work that is not the driver's own.
	outside driverkit.Poller
}

func (p *pollers) init() {
	for _, poller := range []*driverkit.Poller{&p.attach, &p.detach, &p.outside} {
		// A VM's reads refill at 12 a minute, and an operation's polls at 15. Asking less
		// often than that would delay a long operation to save quota that nobody needs.
		poller.MaxInterval = computeRefill / vmReadRefill
	}
	// Each look at another's work is a read of the VM, which has only 36.
	p.outside.MinInterval = time.Second
}

func (p *pollers) of(changes []*volumes.Change) *driverkit.Poller {
	if slices.ContainsFunc(changes, isAttach) {
		return &p.attach
	}
	return &p.detach
}

// maxUsualTime bounds what a slow spell can make of the waits that follow an operation's usual time.
// It is the least that a healthy attach took in https://github.com/kubernetes/kubernetes/issues/78172,
// when Azure was several times slower than it is now.
const maxUsualTime = 15 * time.Second

func usualTime(poller *driverkit.Poller) time.Duration { return min(poller.Median(), maxUsualTime) }

// maxRetryAfter is the client's cap on any Retry-After.
const maxRetryAfter = 10 * time.Minute

// operation is a write that Azure accepted.
type operation struct {
	changes []*volumes.Change
	sent    time.Time
	// link is signed, so it stays out of errors. It is empty if there is none to poll.
	link string
	// monitor says that link is a Location: 202 until the end, then the result.
	monitor bool
	// status is what the last reply said of it.
	status driverkit.Status
	// nextPoll is when that reply's Retry-After ends. It holds back no read of the VM.
	nextPoll time.Time
	failure  error
}

func (a *attempt) newOperation(w *write, sent time.Time, reply *http.Response) *operation {
	op := &operation{changes: w.changes, sent: sent}
	status := reply.Header.Get("Azure-AsyncOperation")
	link := cmp.Or(status, reply.Header.Get("Location"))
	if a.clients.serves(link) {
		op.link, op.monitor = link, status == ""
	}
	// An update that changes nothing is answered with 200 and no operation.
	endedAtOnce := link == "" && reply.StatusCode != http.StatusAccepted
	op.note(reply, endedAtOnce)
	return op
}

func (op *operation) note(reply *http.Response, succeeded bool) {
	delay, _ := driverkit.RetryAfter(reply.Header, delayHeaders...)
	op.status, op.nextPoll = driverkit.Status{State: driverkit.Running}, time.Now().Add(min(delay, maxRetryAfter))
	if succeeded {
		op.status.State = driverkit.Succeeded
	}
}

// await follows an operation to its end, and returns the read that then judged
// the changes. Only ctx makes it abandon one that may be running.
func (a *attempt) await(ctx context.Context, op *operation) (after *machine, err error) {
	a.polling = true
	defer func() { a.polling = false }()
	if op.status.State == driverkit.Running {
		err = a.pollers.of(op.changes).Wait(ctx, driverkit.Operation{
			Began:    op.sent,
			Headroom: func() float64 { return a.gate.Headroom(a.call(a.ref.pollRequest())) },
		}, func(ctx context.Context, chance float64) (status driverkit.Status, _ error) {
			status, after = a.step(ctx, op, chance)
			return status, nil
		})
	}
	if err != nil || after != nil {
		return after, err
	}
	err = a.waitFor(ctx, func() (string, error) {
		if after, err = a.readNode(ctx); errors.Is(err, errStale) {
			return waitingForReads, nil
		}
		return "", err
	})
	return after, err
}

// step finds out once whether an operation has ended. If the VM's budget allows,
// it reads the VM instead of polling, since that one request also confirms the
// work. It returns such a read if it needs no other.
func (a *attempt) step(ctx context.Context, op *operation, chance float64) (driverkit.Status, *machine) {
	untilPoll := time.Until(op.nextPoll)
	if untilPoll > 0 && !a.worthReading(1) {
		return driverkit.Status{RetryAfter: min(untilPoll, computeRefill)}, nil
	}
	polled := untilPoll <= 0 && !a.worthReading(chance)
	var pollErr error
	if polled {
		if pollErr = a.poll(ctx, op); pollErr == nil {
			return op.status, nil
		}
	}
	vm, err := a.readNode(ctx)
	allDone := len(op.changes) > 0 && !slices.ContainsFunc(op.changes, isOpen)
	running := errors.Is(err, errStale)
	if err == nil {
		running = vm.updating()
	}
	switch {
	case running && polled: // The poll failed, so reads are all there is, however few are left.
		return driverkit.Status{State: driverkit.Running, RetryAfter: time.Until(a.nextLook(a.ref))}, nil
	case running:
		return driverkit.Status{State: driverkit.Running}, nil
	case err != nil:
		return driverkit.Status{}, nil
	case vm.converged() && allDone:
		// This mixes two clocks, but the poller keeps it between its polls.
		return driverkit.Status{State: driverkit.Succeeded, Took: value(vm.status).own.at.Sub(op.sent)}, vm
	case !polled && !vm.deleting(): // Only the operation can say what went wrong.
		if wait := time.Until(op.nextPoll); wait > 0 {
			return driverkit.Status{RetryAfter: wait}, nil
		}
		if pollErr = a.poll(ctx, op); pollErr == nil {
			return op.status, nil
		}
	}
	// A Location reports the operation's failure as the poll's own. A throttle or a proxy's
	// page is only about the poll.
	refusedByAzure := asAzure(pollErr).Code != "" && backoff.ClassOf(pollErr) != backoff.Throttled
	if op.monitor && refusedByAzure {
		op.failure = pollErr
	}
	return driverkit.Status{State: driverkit.Ended}, vm
}

// worthReading reports whether to ask after an operation by reading its VM, given
// the chance that it has ended. A read that comes too early uses the VM's budget,
// so the less of that is left, the surer it has to be.
func (a *attempt) worthReading(chance float64) bool {
	return chance*a.spareReads() >= minReadValue && a.gate.Cooldown(a.call(a.ref.getRequest())) == nil
}

// spareReads is 1 while the VM's budget of reads is full, and falls to 0 when only
// one refill of it is left.
func (a *attempt) spareReads() float64 {
	if b, known := a.budgets.Get(a.ref.getRequest().narrowestScope()); known {
		return min(float64(b.left-vmReadRefill)/(vmReadBurst-vmReadRefill), 1)
	}
	return 1
}

// minReadValue is the chance of saving a call that is worth a read of a full budget. It is
// low because a read costs no more than a poll until the budget runs short.
const minReadValue = 0.1

// poll asks after an operation. Its error is the request's, not the operation's.
func (a *attempt) poll(ctx context.Context, op *operation) error {
	r := a.ref.pollRequest()
	if op.link == "" {
		return transient("the operation cannot be polled")
	}
	if err := a.gate.Cooldown(a.call(r)); err != nil {
		return err
	}
	return a.read(ctx, r, func(ctx context.Context, _ *armcompute.ClientFactory) error {
		get, err := runtime.NewRequest(ctx, http.MethodGet, op.link)
		if err != nil {
			return err
		}
		reply, err := a.clients.raw.Pipeline().Do(get)
		if err != nil {
			return err
		}
		defer func() { _ = reply.Body.Close() }()
		if reply.StatusCode >= http.StatusMultipleChoices {
			return runtime.NewResponseError(reply)
		}
		if op.monitor {
			op.note(reply, reply.StatusCode != http.StatusAccepted)
			return nil
		}
		return op.readStatus(reply)
	})
}

func (op *operation) readStatus(reply *http.Response) error {
	var body struct{ Status, StartTime, EndTime string }
	if err := runtime.UnmarshalAsJSON(reply, &body); err != nil || body.Status == "" {
		return cmp.Or(err, errors.New("the operation has no status"))
	}
	// The times only tune later polls, so one that does not parse stays zero.
	started, _ := time.Parse(time.RFC3339, body.StartTime)
	ended, _ := time.Parse(time.RFC3339, body.EndTime)
	state := strings.ToLower(body.Status)
	op.note(reply, state == "succeeded")
	op.status.Took = ended.Sub(started)
	if state == "failed" || state == "canceled" || state == "cancelled" {
		op.status.State, op.failure = driverkit.Ended, classify(request{op: "the VM's update"}, runtime.NewResponseError(reply))
	}
	return nil
}
