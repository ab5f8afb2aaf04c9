// Package csicontroller is the attach half of a CSI controller plugin:
// ControllerPublishVolume, ControllerUnpublishVolume and ListVolumes over a
// [volumes.Client].
//
// A driver embeds a [Server] and adds its own calls, such as CreateVolume. The
// server honours the volume attributes of the cloud's own CSI driver, and returns the
// publish context that its node plugin expects. Package csikube supplies the cluster's
// VolumeAttachments, so that the server's guarantees also hold after a restart.
//
// Each error is a gRPC status, in which errors.Is and errors.As still find the client's
// sentinel and the SDK's error. A driver that keeps its own handlers can use [Code] alone.
package csicontroller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/attachkit/attachkit/internal/private"
	"github.com/attachkit/attachkit/volumes"
)

// Server implements [csi.ControllerServer]. It serves ControllerPublishVolume,
// ControllerUnpublishVolume, ListVolumes and ControllerGetCapabilities; other
// calls are Unimplemented. It logs through the client's logger, leaves no
// goroutine between calls, and is safe for concurrent use.
type Server struct {
	_ struct{}
	csi.UnimplementedControllerServer

	client       *volumes.Client
	provider     volumes.CSI
	log          *slog.Logger
	opts         Options
	capabilities []csi.ControllerServiceCapability_RPC_Type

	published  *pairSet // pairs that the server attached
	unattached *pairSet // pairs that it published without an attach
	account    account
	devices    devices
	takeovers  takeovers
	detaches   pendingDetaches
	deletions  deletions
	history    listHistory
	listings   listings
}

var _ csi.ControllerServer = (*Server)(nil)

// New returns a server over client, which the caller must still shut down. opts may be
// nil, except on a cloud that needs its Cluster.
func New(client *volumes.Client, opts *Options) (*Server, error) {
	if client == nil {
		return nil, errors.New("csicontroller: the client is nil")
	}
	info := private.Info(client)
	s := &Server{
		client: client, provider: *info.CSI, log: client.Logger(),
		published: newPairSet(maxPairs), unattached: newPairSet(maxPairs), deletions: deletions{lateEffect: info.LateEffect},
	}
	s.detaches.since.Life, s.deletions.pairs.Life = pendingDetachTTL, pendingDetachTTL
	if opts != nil {
		s.opts = *opts
	}
	if err := s.opts.check(s.provider); err != nil {
		return nil, fmt.Errorf("csicontroller: invalid options: %w", err)
	}
	if private.Driver(client).Check(volumes.Intent{Action: volumes.ActionDetach, Force: true}) != nil {
		s.opts.ForceDetachAfter = 0
	}
	if s.provider.CannotList && s.opts.Cluster == nil {
		s.opts.DisableListVolumes = true
	}
	s.capabilities = []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME}
	if !s.opts.DisableListVolumes {
		s.capabilities = append(s.capabilities,
			csi.ControllerServiceCapability_RPC_LIST_VOLUMES, csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES)
	}
	if s.provider.ReadOnly {
		s.capabilities = append(s.capabilities, csi.ControllerServiceCapability_RPC_PUBLISH_READONLY)
	}
	for _, capability := range s.opts.Capabilities {
		if !slices.Contains(s.capabilities, capability) {
			s.capabilities = append(s.capabilities, capability)
		}
	}
	return s, nil
}

// ControllerGetCapabilities returns the server's own capabilities and those in
// its [Options].
func (s *Server) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	for _, capability := range s.capabilities {
		response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: capability}},
		})
	}
	return response, nil
}

func (s *Server) neverAttached(volume volumes.VolumeID) bool {
	return s.provider.NeverAttached != nil && s.provider.NeverAttached(volume)
}

// read asks the cloud about one pair.
func (s *Server) read(ctx context.Context, p pair) volumes.VolumeResult {
	report, _ := s.client.Verify(ctx, []volumes.Query{p.query()})
	return report.Volume(p.node, p.volume)
}

// maxReplyMargin is the most of a caller's deadline that is kept for the reply.
const maxReplyMargin = 250 * time.Millisecond

// withReplyMargin returns a context that ends just before ctx's deadline. The
// sidecar then records what the call was waiting for, instead of its own bare
// "deadline exceeded".
func withReplyMargin(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, deadline.Add(-min(maxReplyMargin, time.Until(deadline)/20)))
}
