package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/attachkit/attachkit/volumes"
)

const (
	// startOffset is where in a minute each job starts, which matters to quotas
	// that refill on the minute.
	startOffset = 30 * time.Second
	// patience ends a contender that would never finish.
	patience = 2 * time.Hour
	// liftedCap is above the writes that any scenario has.
	liftedCap = 10_000
)

// contender is a way to do a job: with the client, or with the SDK alone.
type contender struct {
	name     string
	baseline baseline // empty for the client
	// capLifted raises the client's cap on concurrent writes out of the way.
	capLifted bool
}

type performer func(context.Context, job) error

// measure runs a job in a new world, and checks the outcome against the ground
// truth. It must be called in a synctest bubble.
func measure(ctx context.Context, c cloud, s scenario, who contender) (got, floor cost, err error) {
	w := c.open(s)
	defer w.Close()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()

	j, spare, err := populate(w, s)
	if err != nil {
		return got, floor, err
	}
	var perform performer
	if who.baseline == "" {
		var client *volumes.Client
		if client, err = newClient(w, who); err != nil {
			return got, floor, err
		}
		defer func() { err = errors.Join(err, client.Shutdown(context.WithoutCancel(ctx))) }()
		perform = withClient(client)
		err = warmUp(ctx, client, j, spare)
	} else {
		var api sdk
		api, err = w.connect(ctx, who.baseline, j.work)
		perform = withSDK(api, c, who.baseline)
	}
	if err != nil {
		return got, floor, fmt.Errorf("setting up: %w", err)
	}

	// The wait is long enough to refill what the set-up used.
	time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(time.Minute + startOffset)))
	if s.storm {
		w.startNeighbour(ctx)
	}
	before, start := w.Traffic(), time.Now()
	if err := perform(ctx, j); err != nil {
		return got, floor, err
	}
	after := w.Traffic()
	got = cost{
		calls: after.Calls - before.Calls, throttled: after.Throttled - before.Throttled, time: time.Since(start),
		bytes: after.RequestBytes + after.ResponseBytes - before.RequestBytes - before.ResponseBytes,
		byOp:  map[string]int{},
	}
	for op, calls := range after.ByOp {
		if calls > before.ByOp[op] {
			got.byOp[op] = calls - before.ByOp[op]
		}
	}
	writeCap := 0
	if who.baseline == "" && !who.capLifted {
		writeCap = c.writeCap
	}
	return got, w.floor(j, writeCap), checkTruth(w, j)
}

// populate makes a job's nodes and volumes, and a spare volume for the first node.
func populate(w world, s scenario) (j job, spare volumes.VolumeID, err error) {
	j = job{scenario: s, work: make([]volumes.Query, s.nodes)}
	for n := range j.work {
		q := &j.work[n]
		q.Node = w.addNode(n)
		for v := range s.perNode {
			id := w.addVolume(n, fmt.Sprintf("data-%d-%d", n, v))
			q.Volumes = append(q.Volumes, id)
			if s.verb != attach {
				err = errors.Join(err, w.Attach(q.Node, id))
			}
		}
	}
	return j, w.addVolume(0, "spare"), err
}

func checkTruth(w world, j job) error {
	for _, q := range j.work {
		for _, id := range q.Volumes {
			holders, _ := w.Holders(id)
			if _, held := holders[q.Node]; held == (j.verb == detach) {
				return fmt.Errorf("reported done, but %s has the holders %v", id, holders)
			}
		}
	}
	return nil
}

func newClient(w world, who contender) (*volumes.Client, error) {
	driver, err := w.driver()
	if err != nil {
		return nil, err
	}
	var opts volumes.Options
	if who.capLifted {
		opts.Caps.PerGroup = liftedCap
	}
	return volumes.New(driver, &opts)
}

// warmUp makes the client like one in a running controller: it has verified its
// nodes, and has seen an attach and a detach.
func warmUp(ctx context.Context, client *volumes.Client, j job, spare volumes.VolumeID) error {
	node := j.work[0].Node
	_, attachErr := client.AttachOne(ctx, volumes.AttachRequest{Node: node, Volume: spare})
	_, detachErr := client.DetachOne(ctx, volumes.DetachRequest{Node: node, Volume: spare})
	queries := make([]volumes.Query, len(j.work))
	for n, q := range j.work {
		if queries[n].Node = q.Node; j.verb != attach {
			queries[n].Volumes = q.Volumes
		}
	}
	report, _ := client.Verify(ctx, queries)
	return errors.Join(attachErr, detachErr, report.Err())
}

func withClient(client *volumes.Client) performer {
	return func(ctx context.Context, j job) error {
		switch j.verb {
		case verify:
			report, _ := client.Verify(ctx, j.work)
			for _, q := range j.work {
				for _, id := range q.Volumes {
					if result := report.Volume(q.Node, id); result.State != volumes.Attached {
						return errors.Join(fmt.Errorf("%s reads as %v", id, result.State), result.Err)
					}
				}
			}
			return nil
		case detach:
			var requests []volumes.DetachRequest
			for _, q := range j.work {
				for _, id := range q.Volumes {
					requests = append(requests, volumes.DetachRequest{Node: q.Node, Volume: id})
				}
			}
			_, err := client.Detach(ctx, requests)
			return err
		default:
			var callers errgroup.Group
			for _, q := range j.work {
				for _, id := range q.Volumes {
					callers.Go(func() error {
						return persist(ctx, func(ctx context.Context) error {
							_, err := client.AttachOne(ctx, volumes.AttachRequest{Node: q.Node, Volume: id})
							return err
						})
					})
				}
			}
			return callers.Wait()
		}
	}
}
