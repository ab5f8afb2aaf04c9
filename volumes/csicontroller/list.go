package csicontroller

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/attachkit/attachkit/volumes"
)

// ListVolumes lists volumes in order of ID, each with the nodes that hold it. It
// covers the driver's scope, what this server has published, and the [Options]
// Known; the last two keep the sidecar's spelling. A volume counts as published
// from the end of its attach to the end of its detach.
//
// The sidecar takes a missing pair for a lost attachment, and CSI has no error
// per node, so the call fails if any node could not be read.
//
// All pages come from the one listing that the first page makes, and each fits
// gRPC's default message size. A token that is unknown, or older than five
// minutes, is Aborted.
func (s *Server) ListVolumes(ctx context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	limit := int(req.GetMaxEntries())
	if limit < 0 {
		return nil, status.Errorf(codes.InvalidArgument, "max_entries is negative (%d)", limit)
	}
	if token := req.GetStartingToken(); token != "" {
		return s.listings.resume(token, limit)
	}
	ctx, cancel := inTimeToReply(ctx)
	defer cancel()
	entries, err := s.entries(ctx)
	if err != nil {
		return nil, faultStatus(err)
	}
	return s.listings.begin(entries, limit), nil
}

// list reads every node that the server covers.
func (s *Server) list(ctx context.Context) (volumes.Report, error) {
	before := s.published.version()
	known := s.published.queries()
	if s.opts.Known != nil {
		more, err := s.opts.Known(ctx)
		if err != nil {
			return volumes.Report{}, fmt.Errorf("finding the known attachments: %w", err)
		}
		known = append(known, more...)
	}
	report, err := s.client.List(ctx, &volumes.ListOptions{Known: known})
	s.published.forgetDetached(report, before)
	return report, err
}

type entry = csi.ListVolumesResponse_Entry

func (s *Server) entries(ctx context.Context) ([]*entry, error) {
	byID := map[string]*entry{}
	add := func(volume *csi.Volume) {
		byID[volume.GetVolumeId()] = &entry{Volume: volume, Status: &csi.ListVolumesResponse_VolumeStatus{}}
	}
	if s.opts.Volumes != nil {
		inventory, err := s.opts.Volumes(ctx)
		if err != nil {
			return nil, fmt.Errorf("listing the driver's volumes: %w", err)
		}
		for _, volume := range inventory {
			if volume.GetVolumeId() == "" {
				return nil, errors.New("listing the driver's volumes: one has no ID")
			}
			add(volume)
		}
	}

	report, err := s.list(ctx)
	if err != nil {
		return nil, err
	}
	dropInvalidIDs(report)
	if err := report.Err(); err != nil {
		return nil, err
	}
	for _, node := range slices.Sorted(maps.Keys(report.Nodes)) {
		for volume, result := range report.Nodes[node].Volumes {
			if result.State != volumes.Attached && result.State != volumes.Detaching {
				continue
			}
			id := string(volume)
			if byID[id] == nil {
				add(&csi.Volume{VolumeId: id, CapacityBytes: result.SizeBytes})
			}
			held := byID[id].Status
			held.PublishedNodeIds = append(held.PublishedNodeIds, string(node))
		}
	}

	entries := make([]*entry, 0, len(byID))
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		entries = append(entries, byID[id])
	}
	return entries, nil
}

// dropInvalidIDs removes what can never have been published, so that one
// mistyped PersistentVolume does not fail every listing.
func dropInvalidIDs(report volumes.Report) {
	for id, node := range report.Nodes {
		if errors.Is(node.Err, volumes.ErrInvalidID) {
			delete(report.Nodes, id)
			continue
		}
		maps.DeleteFunc(node.Volumes, func(_ volumes.VolumeID, result volumes.VolumeResult) bool {
			return errors.Is(result.Err, volumes.ErrInvalidID)
		})
	}
}
