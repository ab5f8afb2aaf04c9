package csicontroller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/attachkit/attachkit/volumes"
)

// failuresBeforeError is how many listings in a row fail before that is logged
// as an error instead of a warning.
const failuresBeforeError = 3

// ListVolumes lists volumes in order of ID, each with the nodes that hold it. With the
// [Options] Cluster, it reads only the pairs that the cluster names or this server has
// published. Without, it also lists every node in the driver's scope. Those pairs keep the
// sidecar's IDs. A volume counts as published from the end of its attach to the end of
// its detach.
//
// The sidecar treats a pair that is not listed as a lost attachment, and CSI
// cannot report an error for one node. So a node that cannot be read is listed
// with what the sidecar expects on it, or else with what it last had. The call
// fails if the server knows neither, or could read no node at all.
//
// All pages come from the one listing that the first page makes, and each fits
// gRPC's default message size. A token that is unknown, or older than five
// minutes, is Aborted.
func (s *Server) ListVolumes(ctx context.Context, req *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	if s.opts.DisableListVolumes {
		return nil, status.Error(codes.Unimplemented, "ListVolumes is turned off")
	}
	limit := int(req.GetMaxEntries())
	if limit < 0 {
		return nil, status.Errorf(codes.InvalidArgument, "max_entries is negative (%d)", limit)
	}
	if token := req.GetStartingToken(); token != "" {
		return s.listings.resume(token, limit)
	}
	ctx, cancel := withReplyMargin(ctx)
	defer cancel()
	entries, err := s.entries(ctx)
	if err != nil {
		level, failures := slog.LevelWarn, s.history.failures.Add(1)
		if failures >= failuresBeforeError {
			level = slog.LevelError
		}
		s.log.Log(ctx, level, "listing failed, so lost attachments go unnoticed", "failures", failures, "error", err)
		return nil, genericStatus(err)
	}
	if failures := s.history.failures.Swap(0); failures > 0 {
		s.log.InfoContext(ctx, "listing works again", "failures", failures)
	}
	return s.listings.begin(entries, limit), nil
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

	before := s.published.version()
	expected, err := s.expectations(ctx)
	if err != nil {
		return nil, err
	}
	attached, err := s.readAttached(ctx, expected, before)
	if err != nil {
		return nil, err
	}
	list := func(node volumes.NodeID, volume volumes.VolumeID, size int64) {
		id := string(volume)
		if byID[id] == nil {
			add(&csi.Volume{VolumeId: id, CapacityBytes: size})
		}
		byID[id].Status.PublishedNodeIds = append(byID[id].Status.PublishedNodeIds, string(node))
	}
	for p, size := range attached {
		list(p.node, p.volume, size)
		if s.provider.ListedAs == nil {
			continue
		}
		if other := s.provider.ListedAs(p.node, p.volume); other != "" {
			list(p.node, other, size)
		}
	}
	for p := range expected.unattached {
		list(p.node, p.volume, 0)
	}

	entries := make([]*entry, 0, len(byID))
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		nodes := &byID[id].Status.PublishedNodeIds
		slices.Sort(*nodes)
		*nodes = slices.Compact(*nodes)
		entries = append(entries, byID[id])
	}
	return entries, nil
}

// attachedPairs are the pairs that a listing reports as attached, with their sizes.
type attachedPairs map[pair]int64

// readAttached reads the cloud. For a node that could not be read, it uses what the
// sidecar expects or what the last listing had. It forgets the pairs that are detached and
// were last published at or before the given version.
func (s *Server) readAttached(ctx context.Context, expected expectations, version uint64) (attachedPairs, error) {
	var read scopeListing
	attached := attachedPairs{}
	if s.opts.Cluster != nil {
		read.report, _ = s.client.Verify(ctx, expected.queries)
	} else {
		if err := s.listScope(ctx, expected, &read); err != nil {
			return nil, err
		}
		attached = read.unexpected(expected)
	}
	report := read.report
	if err := s.confirmAccountOfListing(ctx, report, expected); err != nil {
		return nil, err
	}

	for p, want := range expected.attached {
		result := report.Volume(want.inCloud.node, want.inCloud.volume)
		if result.State == volumes.Detached {
			s.published.forget(p, version)
		}
		// While a VM is being updated, Azure may not show that an older attach has ended.
		mayStillBeThere := result.State == volumes.Attaching || result.State == volumes.Unknown
		asExpected := mayStillBeThere && !want.pending && !errors.Is(result.Err, volumes.ErrInvalidID)
		if isPublished(result.State) || asExpected {
			attached[p] = result.SizeBytes
		}
	}

	dropInvalidIDs(report)
	if err := errors.Join(read.err, report.Err()); err != nil {
		readAny := slices.ContainsFunc(slices.Collect(maps.Values(report.Nodes)), func(node volumes.NodeResult) bool { return node.Err == nil })
		if !readAny {
			return nil, err
		}
		s.log.WarnContext(ctx, "listing what could not be read as unchanged", "error", err)
	}
	if s.opts.Cluster == nil {
		s.history.set(attached)
	}
	return attached, nil
}

func isPublished(state volumes.State) bool {
	return state == volumes.Attached || state == volumes.Detaching
}

// dropInvalidIDs removes what can never have been published, so that one mistyped
// PersistentVolume does not cause an error in every listing.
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
