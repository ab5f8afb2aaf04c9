package vsphere

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/batching"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// loginHold spaces refused logins, a few of which lock an SSO account.
	loginHold = 3 * time.Minute
	maxLitter = 64
)

type ref = types.ManagedObjectReference

// vcenter is all that the driver keeps for one vCenter.
type vcenter struct {
	host, name string // name is unique within the driver
	client     *vim25.Client
	login      func(context.Context) error

	// clock orders reads, which a time cannot do for those in one instant.
	clock    atomic.Uint64
	watch    watch
	tasks    taskPoller
	memory   memory
	strays   strays
	storage  storage
	versions *versionsReader

	// Locks that are held across calls.
	loggingIn, readingMany chan struct{}

	mu         sync.Mutex
	session    sessionState
	cnsVersion string
	litter     []litter
}

type sessionState struct {
	generation int   // counts successful logins
	attempts   int   // counts all that came to an end
	err        error // of the last attempt
	holdUntil  time.Time
}

func newVCenter(given VCenter) *vcenter {
	vc := &vcenter{host: "vcenter", client: given.Client, login: given.Login, loggingIn: make(chan struct{}, 1)}
	if given.Client.Client != nil {
		vc.host = given.Client.URL().Host
	}
	vc.name = vc.host
	vc.versions = batching.NewCoalescer(vc.readVersions, nil)
	vc.readingMany = make(chan struct{}, 1)
	vc.watch.lock = make(chan struct{}, 1)
	vc.tasks.polling = make(chan struct{}, 1)
	vc.storage.lock = make(chan struct{}, 1)
	return vc
}

func (vc *vcenter) sessionState() sessionState {
	vc.mu.Lock()
	defer vc.mu.Unlock()
	return vc.session
}

// conn is a vCenter as one caller reaches it.
type conn struct {
	*vcenter
	gate *volumes.Gate
	// following means that reads follow up a write, and sit out cool-downs.
	following bool
}

// call puts all of a vCenter's requests in one scope: it is overloaded as a whole.
func (c conn) call(op string, node volumes.NodeKey) volumes.Call {
	return volumes.Call{Op: op, Node: node, Scopes: []backoff.Scope{{Name: providerName + "/" + c.name}}}
}

// read makes one request that changes no VM.
func (c conn) read(ctx context.Context, op string, request func(context.Context) error) error {
	pass := c.gate.Read
	if c.following {
		pass = c.gate.Poll
	}
	return pass(ctx, c.call(op, ""), func(ctx context.Context) error { return classify(op, request(ctx)) })
}

// invoke is read for one of govmomi's generated methods.
func invoke[Req, Res any](ctx context.Context, c conn, op string, m method[Req, Res], request *Req) (response *Res, err error) {
	err = c.read(ctx, op, func(ctx context.Context) error {
		response, err = send(ctx, c.client, m, request)
		return err
	})
	return response, err
}

// withSession runs work, and if the session has ended, logs in and runs it
// again. Tokens and server objects die with a session, so work starts over.
func (c conn) withSession(ctx context.Context, work func() error) error {
	before := c.sessionState()
	err := work()
	if !errors.Is(err, errNoSession) || c.login == nil {
		return err
	}
	loginErr := c.renew(ctx, before)
	if loginErr == nil {
		return work()
	}
	// A login is also refused if the client's owner has just made one.
	if hasFault[types.BaseInvalidLogin](loginErr) {
		if err := work(); !errors.Is(err, errNoSession) {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.session.holdUntil = time.Time{}
			return err
		}
	}
	return volumes.NewError(errLogin, loginErr.Error(), loginErr)
}

// renew logs in, unless someone has tried since before.
func (c conn) renew(ctx context.Context, before sessionState) error {
	release, err := acquire(ctx, c.loggingIn)
	if err != nil {
		return err
	}
	defer release()
	switch now := c.sessionState(); {
	case now.generation != before.generation:
		return nil
	case time.Now().Before(now.holdUntil):
		return backoff.After(now.err, time.Until(now.holdUntil))
	case now.attempts != before.attempts:
		return now.err
	}

	err = c.read(ctx, "Login", c.login)
	if err != nil && ctx.Err() != nil {
		return err // This caller's alone.
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session.attempts++
	c.session.err = err
	if err == nil {
		c.session.generation++
		c.cnsVersion, c.litter = "", nil
	} else if backoff.ClassOf(err) == backoff.Blocked {
		c.session.holdUntil = time.Now().Add(loginHold)
		return backoff.After(err, loginHold)
	}
	return err
}

// litter is a collector, a view or a page token that is of no more use.
type litter struct {
	object ref
	token  string
}

func (vc *vcenter) discard(items ...litter) {
	vc.mu.Lock()
	defer vc.mu.Unlock()
	vc.litter = append(vc.litter, items[:min(len(items), maxLitter-len(vc.litter))]...)
}

// clearLitter destroys what was discarded. What it cannot reach, it keeps.
func (c conn) clearLitter(ctx context.Context) error {
	c.mu.Lock()
	items := c.litter
	c.litter = nil
	c.mu.Unlock()
	for i, item := range items {
		var err error
		switch {
		case item.token != "":
			request := &types.CancelRetrievePropertiesEx{This: item.object, Token: item.token}
			_, err = invoke(ctx, c, "CancelRetrievePropertiesEx", methods.CancelRetrievePropertiesEx, request)
		case item.object.Type == "PropertyCollector":
			_, err = invoke(ctx, c, "DestroyPropertyCollector", methods.DestroyPropertyCollector, &types.DestroyPropertyCollector{This: item.object})
		default:
			_, err = invoke(ctx, c, "DestroyView", methods.DestroyView, &types.DestroyView{This: item.object})
		}
		if err != nil && !isFault(err) && !errors.Is(err, errNoSession) {
			c.discard(items[i:]...)
			return err
		}
	}
	return nil
}
