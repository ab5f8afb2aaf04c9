package csicontroller

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/internal/diskid"
)

// ControllerUnpublishVolume detaches a volume, batched and resumable like
// [Server.ControllerPublishVolume]. It waits for a pending attach to end, and
// succeeds only once the cloud shows the volume off the node; the node or the
// volume may be gone. If both are, the credentials must show something else of the
// cluster's, since they may be another account's. It forces only if the [Options] say so.
//
// With no node ID, it reads every node in the driver's scope, and detaches from those
// that may have the volume. Kubernetes always names the node.
func (s *Server) ControllerUnpublishVolume(ctx context.Context, req *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	ctx, cancel := withReplyMargin(ctx)
	defer cancel()
	if err := withRepair(ctx, req, s.opts.OnUnpublishError, func() error { return s.unpublish(ctx, req) }); err != nil {
		s.logFailure(ctx, "unpublish failed", req.GetNodeId(), req.GetVolumeId(), err)
		return nil, err
	}
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

// unpublish returns an error that is a status.
func (s *Server) unpublish(ctx context.Context, req *csi.ControllerUnpublishVolumeRequest) error {
	asked := pair{volumes.NodeID(req.GetNodeId()), volumes.VolumeID(req.GetVolumeId())}
	if asked.volume == "" {
		return missing("volume_id")
	}
	start, attachedBefore, unattachedBefore := time.Now(), s.published.version(), s.unattached.version()
	detach := volumes.DetachRequest{Node: asked.node, Volume: asked.volume}
	var handled *csi.ControllerUnpublishVolumeResponse
	if s.opts.BeforeUnpublish != nil {
		var err error
		if handled, err = s.opts.BeforeUnpublish(ctx, req, &detach); err != nil {
			return hookStatus(err)
		}
	}
	switch {
	case handled != nil, s.neverAttached(detach.Volume):
		// There is nothing to detach.
	case detach.Node == "":
		if err := s.detachEverywhere(ctx, detach); err != nil {
			return err
		}
	default:
		if err := s.detachPublished(ctx, asked, detach); err != nil {
			return err
		}
	}
	if s.opts.AfterUnpublish != nil && handled == nil {
		if err := s.opts.AfterUnpublish(ctx, req); err != nil {
			return hookStatus(err)
		}
	}
	s.published.forget(asked, attachedBefore)
	s.unattached.forget(asked, unattachedBefore)
	s.devices.release(asked, start)
	s.history.forget(asked)
	return nil
}

// detachPublished detaches the disk that the pair was published with. Its error is a status.
func (s *Server) detachPublished(ctx context.Context, asked pair, detach volumes.DetachRequest) error {
	// If the cluster cannot be read, the driver still refuses what it cannot tell by the ID.
	attachment, clusterErr := s.attachmentOf(ctx, asked)
	if attachment != nil && detach.Volume == asked.volume {
		detach.Volume = s.pinned(*attachment)
	}
	if attachment != nil && !attachment.DeletedAt.IsZero() && s.deletions.note(*attachment) {
		s.detaches.clear(pair{detach.Node, detach.Volume}) // Any time on record is an earlier deletion's.
	}
	if clusterErr != nil {
		s.deletions.noteUnread(asked)
	}
	var result detached
	err := detachForGood(ctx, func(ctx context.Context) error {
		result = s.detach(ctx, detach)
		return result.err
	})
	if errors.Is(err, volumes.ErrInvalidID) && clusterErr == nil {
		wasPublished := attachment != nil && attachment.Attached
		return s.unpublishInvalid(ctx, pair{detach.Node, detach.Volume}, wasPublished || s.published.has(asked), err)
	}
	if err != nil {
		return statusOf(err)
	}
	if !result.nodeGone {
		s.account.noteSign()
		return nil
	}
	if hasNoAttachment := s.opts.Cluster != nil && attachment == nil && clusterErr == nil; hasNoAttachment {
		return nil // No record of an attach would be lost.
	}
	if err := s.confirmAccount(ctx, pair{detach.Node, detach.Volume}); err != nil {
		return genericStatus(err)
	}
	return nil
}

// unpublishInvalid lets go of a VolumeAttachment whose handle names no disk, as when it was
// mistyped. What cannot be attached is detached, but an ID can also be one that another
// driver understood, or that has become ambiguous. Its error is a status.
func (s *Server) unpublishInvalid(ctx context.Context, p pair, wasPublished bool, invalid error) error {
	report, _ := s.client.Verify(ctx, []volumes.Query{{Node: p.node, AllVolumes: true}})
	node := report.Nodes[p.node]
	for _, id := range slices.AppendSeq(slices.Clone(node.OtherIDs), maps.Keys(node.Volumes)) {
		if mayBeTheDisk := diskid.Name(id) == diskid.Name(p.volume); mayBeTheDisk {
			return statusOf(invalid)
		}
	}
	switch {
	case node.Err != nil:
		return statusOf(node.Err)
	case !wasPublished:
		return nil
	case node.State != volumes.NodeGone:
		return statusOf(invalid)
	}
	if err := s.confirmAccount(ctx, p); err != nil {
		return genericStatus(err)
	}
	return nil
}

// detachEverywhere detaches the volume from every node, not only from the holders that a
// listing shows, since a listing would miss an attach that is still pending. Its error is a status.
func (s *Server) detachEverywhere(ctx context.Context, detach volumes.DetachRequest) error {
	expected, err := s.expectations(ctx)
	if err != nil {
		return genericStatus(err)
	}
	report, err := s.client.List(ctx, &volumes.ListOptions{Known: expected.queries})
	if err != nil {
		return genericStatus(err)
	}
	if err := s.confirmAccountOfListing(ctx, report, expected); err != nil {
		return genericStatus(err)
	}
	var queries []volumes.Query
	for node, result := range report.Nodes {
		if !errors.Is(result.Err, volumes.ErrInvalidID) {
			queries = append(queries, pair{node, detach.Volume}.query())
		}
	}
	if s.provider.DetachAlwaysWrites {
		report, _ = s.client.Verify(ctx, queries)
		if err := report.Err(); err != nil {
			return statusOf(err)
		}
		queries = slices.DeleteFunc(queries, func(q volumes.Query) bool {
			_, hasAttachment := expected.attached[pair{q.Node, detach.Volume}]
			return report.Volume(q.Node, detach.Volume).State == volumes.Detached && !hasAttachment
		})
	}
	requests := make([]volumes.DetachRequest, len(queries))
	for i, query := range queries {
		requests[i] = detach
		requests[i].Node = query.Node
	}
	err = detachForGood(ctx, func(ctx context.Context) error {
		_, err := s.client.Detach(ctx, requests)
		return err
	})
	if err != nil {
		return statusOf(err)
	}
	return nil
}
