// Package csicontroller is the attach half of a CSI controller plugin:
// ControllerPublishVolume, ControllerUnpublishVolume and ListVolumes over a
// [volumes.Client].
//
// A driver embeds a [Server] and adds its own calls, such as CreateVolume. One
// that keeps its own handlers can use [Code] alone.
package csicontroller

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/attachkit/attachkit/volumes"
)

// Options tune a [Server]. Its functions may be nil, and are called concurrently.
type Options struct {
	_ struct{}
	// Capabilities are advertised beside PUBLISH_UNPUBLISH_VOLUME, LIST_VOLUMES
	// and LIST_VOLUMES_PUBLISHED_NODES. Add those of the driver's own calls, and
	// PUBLISH_READONLY if the cloud can attach read-only.
	Capabilities []csi.ControllerServiceCapability_RPC_Type

	// Prepare adjusts an attach before it is made, as by setting a provider's
	// options from the volume context. Its error is an InvalidArgument.
	Prepare func(*csi.ControllerPublishVolumeRequest, *volumes.AttachRequest) error

	// Known returns the pairs that the sidecar expects in ListVolumes, in its own
	// spelling: normally those of the driver's VolumeAttachments.
	//
	// A server remembers the spelling of what it has published. Without Known, a
	// restarted one lists the cloud's spelling, and the sidecar publishes each
	// pair that differs, or is outside the driver's scope, once more. That costs
	// a read and no write.
	Known func(context.Context) ([]volumes.Query, error)

	// Volumes returns the driver's own inventory, for ListVolumes to report
	// whether attached or not. Without it, only attached volumes are listed, which
	// is all that the sidecar needs. The server does not change the volumes.
	Volumes func(context.Context) ([]*csi.Volume, error)
}

// Server implements [csi.ControllerServer]. Calls other than its four are
// Unimplemented. It starts no goroutine, and is safe for concurrent use.
type Server struct {
	_ struct{}
	csi.UnimplementedControllerServer

	client       *volumes.Client
	opts         Options
	capabilities []csi.ControllerServiceCapability_RPC_Type
	published    *spellings
	listings     listings
}

var _ csi.ControllerServer = (*Server)(nil)

// New returns a server over client, which stays the caller's to shut down. opts
// may be nil.
func New(client *volumes.Client, opts *Options) (*Server, error) {
	if client == nil {
		return nil, errors.New("csicontroller: the client is nil")
	}
	s := &Server{client: client, published: newSpellings(maxSpellings)}
	if opts != nil {
		s.opts = *opts
	}
	s.capabilities = []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
	}
	for _, capability := range s.opts.Capabilities {
		if capability <= csi.ControllerServiceCapability_RPC_UNKNOWN {
			return nil, fmt.Errorf("csicontroller: invalid options: Capabilities has %v", capability)
		}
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

// maxReplyTime is the most of a caller's deadline that is kept for the reply.
const maxReplyTime = 250 * time.Millisecond

// inTimeToReply ends just before ctx's deadline. The sidecar then records what
// the call was waiting for, instead of its own bare "deadline exceeded".
func inTimeToReply(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, deadline.Add(-min(maxReplyTime, time.Until(deadline)/20)))
}
