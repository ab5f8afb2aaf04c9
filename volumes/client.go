package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"strings"
	"sync"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes/internal/writes"
)

// Limits, set well above what a 5,000-node cluster needs.
const (
	maxIDBytes       = 2048
	maxItemsPerCall  = 2_000_000
	maxPendingWrites = 500_000
)

// shutdownGrace bounds the clean-up that follows the end of Shutdown's context.
const shutdownGrace = 5 * time.Second

var (
	errEmptyID        = NewError(ErrInvalidID, "it is empty", nil)
	errLongID         = NewError(ErrInvalidID, fmt.Sprintf("it is longer than %d bytes", maxIDBytes), nil)
	errNoKey          = NewError(ErrInvalidID, "the driver gave it no key", nil)
	errTooManyPending = NewError(ErrOverloaded, fmt.Sprintf("%d writes are pending", maxPendingWrites), nil)
	errTooManyItems   = backoff.Mark(
		NewError(ErrOverloaded, fmt.Sprintf("more than %d items in one call", maxItemsPerCall), nil), backoff.Permanent)
)

// Client verifies, attaches and detaches volumes through one [Driver]. It is safe
// for concurrent use, and works best when a whole process shares one.
type Client struct {
	*shared
	writer *writer
	gate   *Gate   // for reads that callers asked for
	fresh  *reader // reads at once
	polled *reader // reads once per poll interval

	closing  context.Context // ends when Shutdown is called
	close    context.CancelFunc
	shutdown sync.Once
	stopped  chan struct{} // closed when the first Shutdown returns
}

var (
	_ BulkVerifier = (*Client)(nil)
	_ Attacher     = (*Client)(nil)
)

// shared is what a client's reading and writing halves both use.
type shared struct {
	driver   Driver
	info     DriverInfo
	opts     Options
	observer *observer
	cache    *cache
	activity *activity
}

// New returns a client for d. opts may be nil. New does no I/O and starts no
// goroutine.
func New(d Driver, opts *Options) (*Client, error) {
	if d == nil {
		return nil, errors.New("volumes: the driver is nil")
	}
	info := d.Info()
	if info.Name == "" {
		return nil, errors.New("volumes: the driver's Info has no Name")
	}
	info.LateEffect = cmp.Or(info.LateEffect, 30*time.Second)
	info.CSI = cmp.Or(info.CSI, &CSI{})
	resolved, err := resolve(opts, info)
	if err != nil {
		return nil, fmt.Errorf("volumes: invalid options: %w", err)
	}
	s := &shared{
		driver: d, info: info, opts: resolved,
		observer: newObserver(info.Name, resolved), cache: newCache(), activity: newActivity(),
	}
	c := &Client{shared: s, writer: newWriter(s), stopped: make(chan struct{})}
	c.closing, c.close = context.WithCancel(context.Background())
	c.gate = &Gate{writer: c.writer}
	c.fresh = newReader(s, c.gate, 0)
	c.polled = newReader(s, c.gate, resolved.PollInterval)
	return c, nil
}

// Provider returns the driver's name, such as "ebs".
func (c *Client) Provider() string { return c.info.Name }

// Done returns a channel that is closed when [Client.Shutdown] is called.
func (c *Client) Done() <-chan struct{} { return c.closing.Done() }

// Logger returns the client's logger, for code built on it. It is never nil.
func (c *Client) Logger() *slog.Logger { return c.observer.log }

// Shutdown refuses new work, and ends reads, waits and unsent writes with
// [ErrClosed]. Until ctx ends, it waits for sent writes, and for the time that a lost
// request might still arrive. Any writes that are left are then [ErrUnconfirmed], and
// Shutdown returns ctx's error. Either way it goes on to free what the driver holds on
// the server, for up to 5 s more, and leaves no goroutine behind unless a hook is
// blocked. Later calls only wait for the first.
func (c *Client) Shutdown(ctx context.Context) error {
	first := false
	c.shutdown.Do(func() { first = true })
	if !first {
		return await(ctx, c.stopped)
	}
	defer close(c.stopped)

	idle := c.activity.close()
	c.close()
	c.writer.stepAsCaller(writes.Close{})
	cutShort := await(ctx, idle)
	close(c.observer.impatient)
	c.writer.stop()

	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownGrace)
	defer cancel()
	if await(grace, idle) != nil {
		return errors.Join(cutShort, errors.New("volumes: the driver is ignoring cancellation"))
	}
	releaseErr := c.guard(func() error { return c.driver.Release(grace, c.gate) })
	hooksDone := c.observer.running.close()
	if await(grace, hooksDone) != nil && await(ctx, hooksDone) != nil {
		return errors.Join(cutShort, releaseErr, errors.New("volumes: a hook or the logger is blocked"))
	}
	return errors.Join(cutShort, releaseErr)
}

// await waits for done. If it is closed already, ctx does not matter.
func await(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
		return nil
	default:
	}
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// begin admits a call of so many items. After nil the caller owes activity.done.
func (c *Client) begin(items int) error {
	if items > maxItemsPerCall {
		return errTooManyItems
	}
	if !c.activity.enter() {
		return ErrClosed
	}
	return nil
}

// untilClosed returns a context that Shutdown ends too.
func (c *Client) untilClosed(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(c.closing, func() { cancel(ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// whyEnded returns the error of a context from untilClosed.
func whyEnded(ctx context.Context) error {
	if errors.Is(context.Cause(ctx), ErrClosed) {
		return ErrClosed
	}
	return classified(ctx.Err())
}

func (s *shared) parseNode(id NodeID) (NodeRef, error) {
	id, err := trimID(id)
	if err != nil {
		return NodeRef{}, err
	}
	ref, err := s.driver.ParseNode(id)
	return ref, checkKey(ref.Key, err)
}

func (s *shared) parseVolume(node NodeKey, id VolumeID) (VolumeKey, error) {
	id, err := trimID(id)
	if err != nil {
		return "", err
	}
	key, err := s.driver.ParseVolume(node, id)
	return key, checkKey(key, err)
}

func trimID[ID ~string](id ID) (ID, error) {
	if len(id) > maxIDBytes {
		return "", errLongID
	}
	if id = ID(strings.TrimSpace(string(id))); id == "" {
		return "", errEmptyID
	}
	return id, nil
}

func checkKey[Key ~string](key Key, err error) error {
	switch {
	case err != nil:
		return invalidID(err)
	case key == "":
		return errNoKey
	default:
		return nil
	}
}

// guard turns a driver's panic into an error, since it would otherwise end the
// process from a goroutine that no caller can recover.
func (s *shared) guard(call func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = backoff.Mark(NewError(nil, fmt.Sprint("the driver panicked: ", value), nil), backoff.Permanent)
			failure, stack := err, string(debug.Stack())
			s.observer.run(nil, func() { s.opts.Logger.Error("driver panicked", "error", failure, "stack", stack) })
		}
	}()
	return call()
}

// describe is the driver's Describe with exactly one view per query.
func (s *shared) describe(ctx context.Context, gate *Gate, queries []NodeQuery) []NodeView {
	var views []NodeView
	err := s.guard(func() (err error) {
		views, err = s.driver.Describe(ctx, gate, queries)
		return err
	})
	if err == nil && len(views) != len(queries) {
		err = fmt.Errorf("the driver gave %d answers for %d nodes", len(views), len(queries))
	}
	if err != nil {
		err = classified(err)
		views = make([]NodeView, len(queries))
		for i := range views {
			views[i].Err = err
		}
	}
	return views
}
