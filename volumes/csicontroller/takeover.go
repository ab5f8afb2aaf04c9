package csicontroller

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/internal/logs"
)

// attachOrTakeOver attaches a volume, first detaching it from its holder if no
// other VolumeAttachment names the volume.
//
// This is safe against a concurrent publish to the holder, because a
// VolumeAttachment exists before its publish is called. If that publish passed the
// wait below before the takeover began, the takeover's fresh read finds its
// VolumeAttachment. Otherwise the publish waits until the takeover has ended. So
// no publish can succeed on the holder and then lose its volume.
func (s *Server) attachOrTakeOver(ctx context.Context, asked pair, attach volumes.AttachRequest) volumes.VolumeResult {
	disk, err := private.Identify(s.client, ctx, attach.Node, attach.Volume)
	if err == nil {
		err = s.takeovers.wait(ctx, disk)
	}
	if err != nil {
		return volumes.VolumeResult{Err: err}
	}
	result, err := s.client.AttachOne(ctx, attach)
	held, ok := errors.AsType[*volumes.HeldError](err)
	if !ok || attach.Shared || len(held.Holders) != 1 || errors.Is(err, volumes.ErrUnconfirmed) {
		return result
	}

	end, ok := s.takeovers.begin(disk)
	if !ok {
		return result
	}
	defer end()
	holder := held.Holders[0]
	// A claim in the cache is reason enough to refuse, and spares the API server.
	claim, err := s.findClaim(ctx, VolumeAttachmentQuery{}, asked, pair{holder, attach.Volume}, disk)
	if claim == "" && err == nil {
		claim, err = s.findClaim(ctx, VolumeAttachmentQuery{Fresh: true}, asked, pair{holder, attach.Volume}, disk)
	}
	if err != nil {
		return volumes.VolumeResult{Err: backoff.Mark(fmt.Errorf("cannot tell whether the volume on %s is claimed: %w", holder, err), backoff.Transient)}
	}
	if claim != "" {
		return volumes.VolumeResult{Err: fmt.Errorf("%w; %s", result.Err, claim)}
	}
	s.log.WarnContext(ctx, "detaching a volume that no VolumeAttachment claims", "volume", attach.Volume, "holder", holder, "node", attach.Node,
		logs.MayLoseWrites)
	if err := s.detach(ctx, volumes.DetachRequest{Node: holder, Volume: attach.Volume}).err; err != nil {
		return volumes.VolumeResult{Err: fmt.Errorf("detaching from %s: %w", holder, err)}
	}
	result, _ = s.client.AttachOne(ctx, attach)
	return result
}

// findClaim describes a VolumeAttachment, other than the one being published, that
// may want the disk, or returns "". It ignores which node the VolumeAttachment is
// for, since a new one has no node ID yet.
func (s *Server) findClaim(ctx context.Context, query VolumeAttachmentQuery, asked, holder pair, disk volumes.VolumeKey) (string, error) {
	attachments, err := s.attachments(ctx, query)
	if err != nil {
		return "", err
	}
	var others []VolumeAttachment
	for _, a := range attachments {
		switch {
		case a.pair() == asked, s.neverAttached(a.Volume):
		case a.Volume == "":
			return fmt.Sprintf("VolumeAttachment %s, whose PersistentVolume is missing, may claim it", a.Name), nil
		case a.Volume == asked.volume:
			return fmt.Sprintf("VolumeAttachment %s claims it", a.Name), nil
		default:
			a.Volume = s.pinned(a)
			others = append(others, a)
		}
	}
	if identifyMayCall := private.Info(s.client).Identify != nil; identifyMayCall {
		if others, err = s.onHolder(ctx, holder, others); err != nil {
			return "", err
		}
	}
	for _, a := range others {
		other, err := private.Identify(s.client, ctx, holder.node, a.Volume)
		if err == nil && other == disk {
			return fmt.Sprintf("VolumeAttachment %s claims it", a.Name), nil
		}
		if err != nil && !errors.Is(err, volumes.ErrInvalidID) {
			return "", err
		}
	}
	return "", nil
}

// onHolder keeps the attachments whose volume may be on the holder, in one read. Any other
// name for a disk that is there reads as there too.
func (s *Server) onHolder(ctx context.Context, holder pair, attachments []VolumeAttachment) ([]VolumeAttachment, error) {
	query := holder.query()
	for _, a := range attachments {
		query.Volumes = append(query.Volumes, a.Volume)
	}
	report, _ := s.client.Verify(ctx, []volumes.Query{query})
	if result := report.Volume(holder.node, holder.volume); !isPublished(result.State) {
		return nil, cmp.Or(result.Err, fmt.Errorf("it is now %v there", result.State))
	}
	return slices.DeleteFunc(attachments, func(a VolumeAttachment) bool {
		return report.Volume(holder.node, a.Volume).State == volumes.Detached
	}), nil
}

// takeovers has the disks that are being taken from their holders.
type takeovers struct {
	mu      sync.Mutex
	running map[volumes.VolumeKey]chan struct{} // each is closed when it ends
}

// begin reports false if the disk is being taken already.
func (t *takeovers) begin(disk volumes.VolumeKey) (end func(), ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.running[disk] != nil {
		return nil, false
	}
	if t.running == nil {
		t.running = map[volumes.VolumeKey]chan struct{}{}
	}
	ended := make(chan struct{})
	t.running[disk] = ended
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.running, disk)
		close(ended)
	}, true
}

// wait returns once the takeover of the disk that is running now, if any, has ended.
func (t *takeovers) wait(ctx context.Context, disk volumes.VolumeKey) error {
	t.mu.Lock()
	ended := t.running[disk]
	t.mu.Unlock()
	if ended == nil {
		return nil
	}
	select {
	case <-ended:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("the volume is being taken from its holder: %w", ctx.Err())
	}
}
