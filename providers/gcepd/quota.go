package gcepd

import (
	"slices"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// quota is something that GCE limits per project and region.
type quota string

const (
	readQuota  quota = "reads"
	writeQuota quota = "writes"
	waitQuota  quota = "waits"
	// overallQuota counts the three above together.
	overallQuota quota = "requests"
	// filterQuota is charged for filters that discard over 10,000 resources.
	filterQuota quota = "filter-overhead"
	// operationsQuota bounds pending operations. It clears as they finish.
	operationsQuota quota = "operations"
)

// call is a wire request and the quotas that it draws on.
type call struct {
	volumes.Call
	// prefix starts the names of its project's scopes in its region.
	prefix string
	group  quota
}

// newCall gives a call three scopes: two for the quotas that refill each minute,
// and first its group's, for a throttle that does not say which quota it is.
func newCall(op string, group quota, project, region string) call {
	c := call{prefix: providerName + "/" + project + "/" + region + "/", group: group}
	c.Op = op
	c.Scopes = []backoff.Scope{c.scope(group), c.perMinute(group), c.perMinute(overallQuota)}
	return c
}

func (c call) scope(q quota) backoff.Scope { return backoff.Scope{Name: c.prefix + string(q)} }

func (c call) perMinute(q quota) backoff.Scope {
	return backoff.Scope{Name: c.prefix + string(q) + "-per-minute", Bucket: backoff.Bucket{Window: time.Minute}}
}

// resourceScope is for limits on the rate of changes to one VM.
func resourceScope(node volumes.NodeKey) backoff.Scope {
	return backoff.Scope{Name: providerName + "/" + string(node)}
}

func (c call) on(node nodeRef) call {
	c.Node = node.key()
	return c
}

func (c call) drawing(scopes ...backoff.Scope) call {
	c.Scopes = append(slices.Clip(c.Scopes), scopes...)
	return c
}

// filterSpent reports whether filtered lists are paused in the call's region.
func (c call) filterSpent(gate *volumes.Gate) bool {
	return gate.Cooldown(volumes.Call{Scopes: []backoff.Scope{c.perMinute(filterQuota)}}) != nil
}
