package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// baseline is a way to do a job with the cloud's SDK alone. All of them keep the
// SDK's retries on, and make no read that the API does not force on them.
type baseline string

const (
	// perVolume and perNode wait in the quickest way that the SDK offers.
	perVolume baseline = "call per volume"
	perNode   baseline = "call per node"
	// sdkDefaults is perNode where that exists and otherwise perVolume, with the
	// SDK's waiter as it comes. On AWS it has adaptive retries.
	sdkDefaults baseline = "SDK waiters"
)

var baselines = []baseline{perVolume, perNode, sdkDefaults}

const (
	verifyWorkers = 32
	// quickPoll is the interval of a waiter that takes one.
	quickPoll = time.Second

	firstRetry, longestRetry = time.Second, 30 * time.Second

	noWaiterInVerify = "a verify has no waiter"
	noBulkWrite      = "the API has no write for several volumes"
)

// sdk is the calls that the baselines make.
type sdk interface {
	// holds reads whether the node has all the volumes.
	holds(ctx context.Context, q volumes.Query) (bool, error)
	// start sends one write, and returns the function that waits for its end.
	start(ctx context.Context, v verb, q volumes.Query) (wait func(context.Context) error, err error)
}

func withSDK(api sdk, c cloud, b baseline) performer {
	return func(ctx context.Context, j job) error {
		size := j.perNode
		if b == perVolume || c.lacks(perNode, j.verb) != "" {
			size = 1
		}
		var callers errgroup.Group
		if j.verb == verify {
			callers.SetLimit(verifyWorkers)
		}
		for _, q := range j.work {
			turn := make(chan struct{}, 1)
			for ids := range slices.Chunk(q.Volumes, size) {
				part := volumes.Query{Node: q.Node, Volumes: ids}
				callers.Go(func() error {
					if j.verb == verify {
						return readWithSDK(ctx, api, part)
					}
					if c.oneWritePerNode {
						turn <- struct{}{}
						defer func() { <-turn }()
					}
					return writeWithSDK(ctx, api, j.verb, part)
				})
			}
		}
		return callers.Wait()
	}
}

func readWithSDK(ctx context.Context, api sdk, q volumes.Query) error {
	var held bool
	err := persist(ctx, func(ctx context.Context) (err error) {
		held, err = api.holds(ctx, q)
		return err
	})
	if err == nil && !held {
		return fmt.Errorf("%s does not show %v", q.Node, q.Volumes)
	}
	return err
}

// writeWithSDK never sends a write again because its wait failed.
func writeWithSDK(ctx context.Context, api sdk, v verb, q volumes.Query) error {
	var wait func(context.Context) error
	err := persist(ctx, func(ctx context.Context) (err error) {
		wait, err = api.start(ctx, v, q)
		return err
	})
	if err != nil {
		return err
	}
	return persist(ctx, wait)
}

// persist is every contender's caller: it tries again until ctx ends, as a
// controller's queue would.
func persist(ctx context.Context, try func(context.Context) error) error {
	for delay := firstRetry; ; delay = min(2*delay, longestRetry) {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if ended := backoff.Sleep(ctx, delay+rand.N(delay/5)); ended != nil {
			return errors.Join(err, ended)
		}
	}
}

func containsAll(have, want []volumes.VolumeID) bool {
	return !slices.ContainsFunc(want, func(id volumes.VolumeID) bool { return !slices.Contains(have, id) })
}
