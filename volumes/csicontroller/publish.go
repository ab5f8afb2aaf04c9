package csicontroller

import (
	"context"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/attachkit/attachkit/volumes"
)

// ControllerPublishVolume attaches a volume, in one batch with concurrent calls
// for the same node. It succeeds only once the cloud shows the volume attached,
// and returns the publish context that the cloud's node plugin expects.
//
// An attach that outlasts the deadline runs on, and the next call joins it. A
// volume that another node holds is never taken, and is shared only under a
// multi-node access mode. Errors have the codes of [Code], except that
// AlreadyExists is kept for a volume that is on the node: one that the node
// cannot take at all is InvalidArgument.
func (s *Server) ControllerPublishVolume(ctx context.Context, req *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	attach, err := s.attachRequest(req)
	if err != nil {
		return nil, err
	}
	ctx, cancel := inTimeToReply(ctx)
	defer cancel()
	result, err := s.client.AttachOne(ctx, attach)
	if err != nil {
		return nil, s.refusal(ctx, attach, result)
	}
	s.published.remember(pair{attach.Node, attach.Volume})
	return &csi.ControllerPublishVolumeResponse{PublishContext: s.client.PublishContext(result.Attachment)}, nil
}

// attachRequest checks and translates req. Its error is a status.
func (s *Server) attachRequest(req *csi.ControllerPublishVolumeRequest) (volumes.AttachRequest, error) {
	attach := volumes.AttachRequest{
		Node: volumes.NodeID(req.GetNodeId()), Volume: volumes.VolumeID(req.GetVolumeId()), ReadOnly: req.GetReadonly(),
	}
	switch {
	case attach.Volume == "":
		return attach, missing("volume_id")
	case attach.Node == "":
		return attach, missing("node_id")
	case req.GetVolumeCapability() == nil:
		return attach, missing("volume_capability")
	}
	switch req.GetVolumeCapability().GetAccessMode().GetMode() {
	case csi.VolumeCapability_AccessMode_UNKNOWN:
		return attach, missing("volume_capability.access_mode")
	case csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
		csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
		csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:
		attach.Shared = true
	}
	if s.opts.Prepare != nil {
		if err := s.opts.Prepare(req, &attach); err != nil {
			return attach, status.Error(codes.InvalidArgument, err.Error())
		}
	}
	return attach, nil
}

// refusal returns the status for a failed attach. For a mode that cannot be
// had, CSI's code depends on whether the volume is on the node already, which
// the refusal does not always say.
func (s *Server) refusal(ctx context.Context, attach volumes.AttachRequest, result volumes.VolumeResult) error {
	err := result.Err
	unsupportedMode := attach.ReadOnly && result.State == volumes.Unknown && errors.Is(err, volumes.ErrUnsupported)
	maybeElsewhere := Code(err) == codes.AlreadyExists && result.State != volumes.Attached
	if !unsupportedMode && !maybeElsewhere {
		return statusOf(err)
	}
	report, _ := s.client.Verify(ctx, []volumes.Query{{Node: attach.Node, Volumes: []volumes.VolumeID{attach.Volume}}})
	switch now := report.Volume(attach.Node, attach.Volume); {
	case now.State == volumes.Detached:
		return status.Error(codes.InvalidArgument, err.Error())
	case now.State == volumes.Attached && unsupportedMode && !now.ReadOnly:
		return status.Error(codes.AlreadyExists, "the volume is attached read-write: "+err.Error())
	default:
		return statusOf(err)
	}
}

// ControllerUnpublishVolume detaches a volume, batched and resumable like
// [Server.ControllerPublishVolume]. It waits out a pending attach, and succeeds
// only once the cloud shows the volume off the node; the node or the volume may
// be gone. It never forces.
//
// With no node ID, it detaches from every node that [Server.ListVolumes] covers,
// at the cost of a read of each. Kubernetes always names the node.
func (s *Server) ControllerUnpublishVolume(ctx context.Context, req *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	node, volume := volumes.NodeID(req.GetNodeId()), volumes.VolumeID(req.GetVolumeId())
	if volume == "" {
		return nil, missing("volume_id")
	}
	ctx, cancel := inTimeToReply(ctx)
	defer cancel()

	var err error
	if node == "" {
		err = s.detachEverywhere(ctx, volume)
	} else {
		err = s.detach(ctx, pair{node, volume})
	}
	if err != nil {
		return nil, err
	}
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

func (s *Server) detach(ctx context.Context, p pair) error {
	before := s.published.version()
	if _, err := s.client.DetachOne(ctx, volumes.DetachRequest{Node: p.node, Volume: p.volume}); err != nil {
		return statusOf(err)
	}
	s.published.forget(p, before)
	return nil
}

// detachEverywhere does not trust a listing to name the holders, since it would
// miss an attach that is still pending.
func (s *Server) detachEverywhere(ctx context.Context, volume volumes.VolumeID) error {
	before := s.published.version()
	report, err := s.list(ctx)
	if err != nil {
		return faultStatus(err)
	}
	var requests []volumes.DetachRequest
	for node, result := range report.Nodes {
		if !errors.Is(result.Err, volumes.ErrInvalidID) {
			requests = append(requests, volumes.DetachRequest{Node: node, Volume: volume})
		}
	}
	if _, err := s.client.Detach(ctx, requests); err != nil {
		return statusOf(err)
	}
	for _, request := range requests {
		s.published.forget(pair{request.Node, volume}, before)
	}
	return nil
}
