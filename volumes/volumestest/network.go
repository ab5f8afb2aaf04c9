package volumestest

import (
	"context"
	"errors"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

var (
	errThrottled   = backoff.Mark(errors.New("too many requests"), backoff.Throttled)
	errUnavailable = backoff.Mark(errors.New("service unavailable"), backoff.Transient)
	errDenied      = backoff.Mark(errors.New("permission denied"), backoff.Blocked)
	errBroken      = backoff.Mark(errors.New("connection broke"), backoff.Transient)
)

// request carries one call to the cloud and back, with its latency and fault.
// serve runs under the cloud's lock, and after an error it may still run later.
func (c *Cloud) request(ctx context.Context, request Request, serve func(now time.Time)) error {
	if err := backoff.Sleep(ctx, c.opts.RoundTrip/2); err != nil {
		return err
	}
	fault := c.arrive(request)
	if fault.Kind == ServeLate {
		defer c.lock()()
		c.schedule(time.Now().Add(fault.Delay), serve)
		return errBroken
	}
	if err := backoff.Sleep(ctx, fault.Delay); err != nil {
		return err
	}
	if fault.Kind == NoFault || fault.Kind == LoseReply {
		unlock := c.lock()
		serve(time.Now())
		unlock()
	}
	if err := backoff.Sleep(ctx, c.opts.RoundTrip/2); err != nil {
		return err
	}
	switch fault.Kind {
	case Throttle:
		if fault.RetryAfter > 0 {
			return backoff.After(errThrottled, fault.RetryAfter)
		}
		return errThrottled
	case Unavailable:
		return errUnavailable
	case Deny:
		return errDenied
	case LoseReply:
		return errBroken
	default:
		return nil
	}
}

func (c *Cloud) arrive(request Request) Fault {
	unlock := c.lock()
	c.traffic.Calls++
	c.traffic.ByOp[request.Op]++
	if request.Write {
		c.traffic.Writes++
	}
	pick := c.pick
	unlock()
	if pick == nil {
		return Fault{}
	}
	fault := pick(request)
	if fault.Kind == Throttle {
		defer c.lock()()
		c.traffic.Throttled++
	}
	return fault
}
