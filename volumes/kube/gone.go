package kube

import (
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// This file has the one rule for believing that a VM is gone, and does no I/O.
//
// A cloud answers for a VM that the credentials cannot see, in another account or vCenter
// or without a role, exactly as for one that was deleted. So the answer counts only with
// evidence that these credentials would show the VM if it existed:
//
//   - Nothing says otherwise of this VM: see sighting.doubt.
//   - The credentials still work: since this VM went, they have shown another.
//   - They have shown this very VM, or else they cover the cluster and show one of its
//     disks: see census.doubt and doubtDisks.
//
// A tool asks for more where a mistake would cost data: see nodeFailover.doubtGone and
// nodeVolumes.read.

const (
	// heartbeatWindow is a little over the 5 minutes after which a kubelet posts an
	// unchanged status again.
	heartbeatWindow = 6 * time.Minute
	// hiddenAfter is well over the 50 s for which the control plane, by default, leaves the
	// Node of a deleted VM ready. A kubelet that outlives its VM by more has a VM.
	hiddenAfter = 2 * time.Minute
	// sameAbsence is the longest gap between two reads that still show one absence. Over a
	// longer one, a VM may have been made again under its name and deleted again.
	sameAbsence = 6 * time.Minute

	// defaultGracePeriod allows for clouds that list new instances late.
	defaultGracePeriod = 5 * time.Minute
	// defaultMaxGonePercent is under a third, so that one zone of three is over it.
	defaultMaxGonePercent = 30

	checkAccountHint = "check the credentials' account, region and roles, or give them a node selector"
)

// errGoneInDoubt is matched by every reason for not believing that a VM is gone.
var errGoneInDoubt = errors.New("the cloud does not know the VM")

func inDoubt(format string, args ...any) error {
	return backoff.Mark(fmt.Errorf("%w, %w", errGoneInDoubt, fmt.Errorf(format, args...)), backoff.Transient)
}

var (
	errHeartbeating = inDoubt("but its kubelet is heartbeating; %s", checkAccountHint)
	errHidden       = inDoubt("but did not while its kubelet was heartbeating either; %s", checkAccountHint)
	errNoLiveVM     = inDoubt("nor those of the other Nodes that were looked up; %s", checkAccountHint)
	errOthersHidden = inDoubt("nor those of some Nodes that are heartbeating; %s", checkAccountHint)
	errOthersUnread = inDoubt("and a live node could not be read to check the account")
)

// readyCondition returns the zero condition if the kubelet has posted none.
func readyCondition(node *corev1.Node) corev1.NodeCondition {
	for _, c := range node.Status.Conditions {
		if c.Type == corev1.NodeReady {
			return c
		}
	}
	return corev1.NodeCondition{}
}

func isReady(node *corev1.Node) bool { return readyCondition(node).Status == corev1.ConditionTrue }

// lastAlive returns when the Node last showed that its kubelet runs, or zero if the kubelet
// is silent. Ready=False comes from the kubelet itself; the control plane sets Unknown.
func lastAlive(node *corev1.Node) time.Time {
	switch c := readyCondition(node); c.Status {
	case corev1.ConditionTrue:
		return time.Now()
	case corev1.ConditionFalse:
		return c.LastHeartbeatTime.Time
	default:
		return time.Time{}
	}
}

func isHeartbeating(node *corev1.Node) bool { return time.Since(lastAlive(node)) < heartbeatWindow }

// goneLimits are the rule's two settings.
type goneLimits struct {
	gracePeriod    time.Duration
	maxGonePercent int
}

var defaultGoneLimits = goneLimits{defaultGracePeriod, defaultMaxGonePercent}

func (l goneLimits) isYoung(node *corev1.Node) bool {
	return time.Since(node.CreationTimestamp.Time) < l.gracePeriod
}

// sighting is what one client's reads have shown of a VM.
type sighting struct {
	// askedAt is when the latest read was sent, whatever came of it.
	askedAt time.Time
	// shownAt is when the latest read that found the VM was sent, or zero if none has.
	shownAt time.Time
	// goneSince is when the first read of its present absence ended, and goneAt when the
	// latest was sent. Both are zero while the VM is shown.
	goneSince, goneAt time.Time
	// hidden reports that the kubelet lived on while the cloud called the VM gone.
	hidden bool
	// diskShown reports that the credentials have shown one of its disks.
	diskShown bool
}

func (s sighting) wasShown() bool { return !s.shownAt.IsZero() }
func (s sighting) isGone() bool   { return !s.goneSince.IsZero() }

// with adds a read that has just ended. See isOutlivedBy for markedAt.
func (s sighting) with(node *corev1.Node, vm volumes.NodeResult, sent, markedAt time.Time) sighting {
	s.askedAt = latest(s.askedAt, sent)
	switch {
	case vm.Err != nil:
	case vm.State != volumes.NodeGone:
		return sighting{askedAt: s.askedAt, shownAt: latest(s.shownAt, sent)}
	case sent.Before(s.shownAt): // A later read has overtaken this one.
	default:
		if sent.Sub(s.goneAt) > sameAbsence {
			s.goneSince = time.Now()
		}
		s.goneAt = latest(s.goneAt, sent)
		s.hidden = s.hidden || s.isOutlivedBy(node, markedAt)
	}
	return s
}

// isOutlivedBy reports whether the kubelet has lived on while its VM was gone. markedAt is when
// the control plane last marked the Node of any gone VM unreachable. It does so at its client's
// rate, so after a large eviction Nodes stay ready for many minutes. Being ready is therefore a
// sign of life only once it has stopped.
func (s sighting) isOutlivedBy(node *corev1.Node, markedAt time.Time) bool {
	if s.goneAt.Sub(s.goneSince) < hiddenAfter {
		return false
	}
	c := readyCondition(node)
	postedSince := c.Status != corev1.ConditionUnknown && c.LastHeartbeatTime.Sub(s.goneSince) >= hiddenAfter
	leftReady := c.Status == corev1.ConditionTrue && s.goneAt.Sub(markedAt) >= hiddenAfter
	return postedSince || leftReady
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// doubt returns what the VM's own history says against its being gone.
func (s sighting) doubt(node *corev1.Node, limits goneLimits) error {
	switch {
	case isHeartbeating(node):
		return errHeartbeating
	case s.hidden:
		// A Node of a second account is "gone" all its life. That is no news when its
		// kubelet pauses, even if it is the only such Node.
		return errHidden
	case !s.wasShown() && limits.isYoung(node):
		return inDoubt("but Node %s is less than %v old", node.Name, limits.gracePeriod)
	default:
		return nil
	}
}

// census counts what the credentials have shown of the Nodes in scope.
type census struct {
	nodes int
	// shown counts the VMs that they have shown, and liveShown those that also heartbeat.
	shown, liveShown int
	// neverShown counts those that they have only ever called gone.
	neverShown int
	// liveHidden counts the VMs that must exist, and that they call gone.
	liveHidden int
	// liveUnread has the shards with a heartbeating Node whose VM could not be read.
	liveUnread map[string]bool
}

func (c *census) add(node *corev1.Node, shard string, s sighting, limits goneLimits) {
	c.nodes++
	live := isHeartbeating(node)
	switch {
	case s.hidden:
		c.liveHidden++
	case s.wasShown():
		// It counts even if it is gone now: the Nodes of an evicted pool stay ready for a while.
		if c.shown++; live {
			c.liveShown++
		}
	case limits.isYoung(node): // The cloud may not list it yet.
	case s.isGone() && live:
		c.liveHidden++
	case s.isGone():
		c.neverShown++
	case live:
		if c.liveUnread == nil {
			c.liveUnread = map[string]bool{}
		}
		c.liveUnread[shard] = true
	}
}

func (c *census) coversEveryLiveNode() bool {
	return c.liveShown > 0 && c.liveHidden == 0 && len(c.liveUnread) == 0
}

// doubt returns why the credentials may not reach a VM in the shard that they have never shown.
func (c *census) doubt(shard string, limits goneLimits) error {
	switch {
	case c.liveHidden > 0:
		return errOthersHidden
	case c.liveUnread[shard]:
		return errOthersUnread
	case c.shown == 0:
		return errNoLiveVM
	case c.coversEveryLiveNode():
		// However many are gone, as when a Spot pool is evicted.
		return nil
	case c.neverShown > max(1, c.nodes*limits.maxGonePercent/100):
		// The brake, for what the evidence cannot settle: no kubelet reaches the control
		// plane, or another zone cannot be read.
		return inDoubt("and %d of %d Nodes look gone at once, which is over %d%%; %s", c.neverShown, c.nodes, limits.maxGonePercent, checkAccountHint)
	default:
		return nil
	}
}

// goneDoubts applies the rule to a single report, which has the VM of each Node under its
// providerID. The function that it returns is for a VM that the report shows gone.
func goneDoubts(s scope, nodes []*corev1.Node, report volumes.Report) func(*corev1.Node) error {
	var c census
	for _, node := range nodes {
		if vm, ok := report.Nodes[vmOf(node)]; ok && s.covers(node) {
			c.add(node, s.refOf(node).Shard, sighting{}.with(node, vm, time.Now(), time.Time{}), defaultGoneLimits)
		}
	}
	return func(node *corev1.Node) error {
		if err := (sighting{}).doubt(node, defaultGoneLimits); err != nil {
			return err
		}
		return c.doubt(s.refOf(node).Shard, defaultGoneLimits)
	}
}
