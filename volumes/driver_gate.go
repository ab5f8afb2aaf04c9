package volumes

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes/internal/undelivered"
	"github.com/attachkit/attachkit/volumes/internal/writes"
)

const (
	defaultCallTimeout = time.Minute
	// maxGatePause is the longest cool-down that a read or a write sits out in
	// the gate. A longer one fails it, so that its batch gives up its slot.
	maxGatePause = 2 * time.Second
	// maxRetryAfter caps a cloud's advice to stay away, so that one wrong header
	// cannot stop the client for good.
	maxRetryAfter = 10 * time.Minute
)

// ErrWithdrawn is returned to a driver by [Gate.Write] and [Gate.Prepare] when none of the
// changes is wanted from this batch any more. Nothing was sent. Apply may carry on, or return it.
var ErrWithdrawn = sentinel("withdrawn before it was sent", backoff.Transient)

// Call describes one wire request.
type Call struct {
	_ struct{}
	// Op is the cloud's name for the request. It is used as a metric label.
	Op string
	// Node is the node that the request is addressed to, if there is one.
	Node NodeKey
	// Scopes are the quotas that the request draws on, narrowest first. With
	// none, it has a scope named after the driver and Op.
	Scopes []backoff.Scope
	// Timeout bounds the request once it is admitted. Zero means one minute.
	Timeout time.Duration
}

// Gate is what every wire request passes through: each page, each poll. It
// paces requests, learns from throttles, bounds each request's time, and feeds
// the hooks, the log and the statistics. It never retries.
//
// The function given to it makes exactly one request and returns its error
// already classified; an unclassified one counts as Transient. A gate may be
// kept and shared between calls, as by a poller.
//
// A request made with a context derived from Apply's belongs to its batch: its wait for quota
// does not count against the batch's time, and unless it is a Poll, 5 s without a
// reply show that the batch has hung. A read that serves several batches should go
// through driverkit's Reader, which keeps it off their clocks.
type Gate struct {
	writer *writer
	// urgent puts reads ahead of those that only verify.
	urgent bool
	// patient makes reads sit out any cool-down, as polls do.
	patient bool
}

// Read makes a request that changes nothing. During a long cool-down it fails
// at once, with a retry-after.
func (g *Gate) Read(ctx context.Context, call Call, send func(context.Context) error) error {
	if g.patient {
		return g.Poll(ctx, call, send)
	}
	request := backoff.Request{Scopes: g.scopes(call), Urgent: g.urgent, MaxPause: maxGatePause}
	return g.read(ctx, call, request, false, send)
}

// Poll makes a request that follows up a write already sent: a poll, or the read
// that confirms it. It goes ahead of verifies, and sits out any cool-down that
// ctx allows.
func (g *Gate) Poll(ctx context.Context, call Call, send func(context.Context) error) error {
	return g.read(ctx, call, backoff.Request{Scopes: g.scopes(call), Urgent: true}, true, send)
}

func (g *Gate) read(ctx context.Context, call Call, request backoff.Request, poll bool, send func(context.Context) error) error {
	tracked := g.track(ctx, &request, nil, poll)
	defer tracked.end()
	err := g.writer.opts.Limiter.Do(ctx, request, func(ctx context.Context) error {
		tracked.admit()
		return g.send(ctx, call, false, tracked, send)
	})
	if err != nil {
		return &callError{classified(err)}
	}
	return nil
}

// Write makes a request that carries out changes. Once the request is admitted,
// send gets those of them that a caller is still waiting for, and must put only those
// in it. The others are closed; if none is left, Write returns [ErrWithdrawn].
//
// A change that was sent is watched to its end even if its callers go, but is not sent
// again. So a driver's own repairs come through here too, with the change that they are
// for, and any step of one may be withdrawn.
//
// A Transient error leaves the outcome unknown, and Write adds [ErrUnconfirmed]
// to it. Any other class, or [ErrCredentials], is a refusal that had no effect.
// Write fails no change itself, so a driver may send some of them again.
func (g *Gate) Write(ctx context.Context, call Call, changes []*Change, send func(ctx context.Context, open []*Change) error) error {
	open, err := g.sendForCallers(ctx, call, changes, writes.Send{Changes: innerChanges(changes)}, send)
	if len(open) == 0 {
		return err
	}
	reply := writes.Reply{Changes: innerChanges(open), Err: err}
	switch {
	case err == nil:
		reply.Kind = writes.Accepted
	case errors.Is(err, ErrUnconfirmed), backoff.ClassOf(err) == backoff.Transient && !errors.Is(err, ErrCredentials):
		reply.Kind, err = writes.Lost, &callError{Unconfirmed(err)}
	default:
		reply.Kind, err = writes.Refused, &callError{err}
	}
	g.writer.stepAsDriver(reply)
	for _, c := range open {
		if c.Force && reply.Kind != writes.Refused {
			g.writer.observer.forced(context.WithoutCancel(ctx), c, err)
		}
	}
	return err
}

// Prepare makes a request that changes the cloud for the sake of a change, without
// attaching or detaching, such as one that registers its disk. Like [Gate.Write], it
// returns [ErrWithdrawn] unless a caller is waiting for the change.
func (g *Gate) Prepare(ctx context.Context, call Call, change *Change, send func(context.Context) error) error {
	open, err := g.sendForCallers(ctx, call, []*Change{change}, writes.Prepare{Change: change.inner},
		func(ctx context.Context, _ []*Change) error { return send(ctx) })
	if len(open) == 0 || err == nil {
		return err
	}
	return &callError{err}
}

// sendForCallers is the only way out for a request that changes the cloud. It returns the
// changes that the request went out for, which the engine picks when it gets the event.
func (g *Gate) sendForCallers(
	ctx context.Context, call Call, changes []*Change, event writes.Event, send func(context.Context, []*Change) error,
) (open []*Change, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w := g.writer
	w.asDriver(func() { err = w.enterGate(changes, cancel) })
	if err != nil {
		return nil, err
	}
	request := backoff.Request{
		Scopes:   g.scopes(call),
		Urgent:   slices.ContainsFunc(changes, func(c *Change) bool { return c.Action == ActionDetach }),
		MaxPause: maxGatePause,
	}
	tracked := g.track(ctx, &request, changes, false)
	defer tracked.end()
	var hooks sync.WaitGroup
	defer hooks.Wait()
	err = classified(w.opts.Limiter.Do(ctx, request, func(ctx context.Context) error {
		tracked.admit()
		// Nothing may block between here and the send. A slow hook would hold the request
		// until its callers had left, so the hooks run beside it.
		w.locked(hooks.Go, func() { open = w.pickWanted(changes, event) })
		if len(open) == 0 {
			return ErrWithdrawn
		}
		defer w.cutOffIfUnwanted(open, cancel)()
		return g.send(undelivered.Expire(ctx), call, true, tracked, func(ctx context.Context) error { return send(ctx, slices.Clone(open)) })
	}))
	if len(open) == 0 {
		w.asDriver(func() { err = w.giveUpGate(changes, err) })
	}
	return open, err
}

// Cooldown returns the error that call would fail with at once, or nil. Apply
// uses it to skip its first read when the write could not follow.
func (g *Gate) Cooldown(call Call) error {
	pause := g.writer.opts.Limiter.Cooldown(g.scopes(call)...)
	if pause <= maxGatePause {
		return nil
	}
	err := errors.New(call.Op + " is cooling down after a throttle")
	return &callError{backoff.After(backoff.Mark(err, backoff.Throttled), pause)}
}

// Pause holds back a scope's requests, as when a reply says that its quota is
// used up.
func (g *Gate) Pause(scope string, d time.Duration) {
	g.writer.opts.Limiter.Pause(scope, min(d, maxRetryAfter))
}

// Headroom returns the share of call's quota that is left, from 0 to 1, as
// [backoff.Limiter.Headroom] does. A driver polls less often as it falls.
func (g *Gate) Headroom(call Call) float64 { return g.writer.opts.Limiter.Headroom(g.scopes(call)...) }

func (g *Gate) scopes(call Call) []backoff.Scope {
	if len(call.Scopes) > 0 {
		return call.Scopes
	}
	return []backoff.Scope{{Name: g.writer.info.Name + "/" + call.Op}}
}

func (g *Gate) send(ctx context.Context, call Call, write bool, tracked *trackedRequest, send func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, gatedKey{}, true), cmp.Or(call.Timeout, defaultCallTimeout))
	defer cancel()
	start := time.Now()
	err := send(ctx)
	if err != nil && backoff.ClassOf(err) == "" {
		class := backoff.Transient
		if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			class = backoff.Permanent
		}
		err = backoff.Mark(NewError(nil, err.Error(), err), class)
	}
	if wait, _ := backoff.RetryAfter(err); wait > maxRetryAfter {
		err = backoff.After(err, maxRetryAfter)
	}
	tracked.end()
	event := CallEvent{
		Context: context.WithoutCancel(ctx), Op: call.Op, Node: call.Node, Write: write,
		Queued: start.Sub(tracked.queued), Duration: time.Since(start), Err: err,
	}
	observer := g.writer.observer
	observer.countCall(event)
	var leave <-chan struct{}
	if tracked.onCaller {
		leave = tracked.ctx.Done()
	}
	observer.call(event, leave)
	return err
}

type gatedKey struct{}

// Gated reports whether ctx is that of a request which a [Gate] has admitted. A provider's
// middleware passes such a request straight on, so that the limiter counts it once.
func Gated(ctx context.Context) bool { return ctx.Value(gatedKey{}) != nil }

// callError marks an error as a request's, and so worth a retry, as opposed to a
// conclusion from what a request returned.
type callError struct{ error }

func (e *callError) Unwrap() error { return e.error }
