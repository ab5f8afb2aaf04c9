// Command drain-operator drains the Nodes that are annotated for it, on any of the
// four clouds, and sets their SafeToDelete condition once the cloud shows their
// volumes gone. See docs/operators.md.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/retryqueue"
	"github.com/attachkit/attachkit/examples/internal/cloud"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/kube"
)

type config struct {
	cloud           cloud.Config
	drain           kube.DrainOptions
	retries         backoff.Policy
	waveSize        int
	reattachTimeout time.Duration

	kubeconfig, metricsAddress, leaseNamespace string
	leaderElect                                bool
	leaseDuration                              time.Duration
}

func (c *config) addFlags(flags *flag.FlagSet) {
	c.cloud.AddFlags(flags)
	retryqueue.AddFlags(flags, &c.retries)
	flags.IntVar(&c.waveSize, "wave-size", 64, "how many pods with volumes to evict from a node at once")
	flags.DurationVar(&c.reattachTimeout, "reattach-timeout", 0, "how long to wait for each wave's volumes to be attached elsewhere (default no wait)")
	flags.Func("ignore-volume", "`ID` of a disk that may stay on a node and be deleted with it; may be repeated", func(id string) error {
		c.drain.Ignore = append(c.drain.Ignore, volumes.VolumeID(id))
		return nil
	})
	flags.Func("csi-driver", "`name` of a CSI driver for the cloud's disks (default the usual ones); may be repeated", func(name string) error {
		c.drain.Drivers = append(c.drain.Drivers, name)
		return nil
	})
	flags.StringVar(&c.kubeconfig, "kubeconfig", "", "the cluster's `file` (default the pod's service account)")
	flags.StringVar(&c.metricsAddress, "metrics-address", "127.0.0.1:8080", "`address` that serves /metrics, or 0 for none")
	flags.BoolVar(&c.leaderElect, "leader-elect", true, "work only while holding the lease, so that several replicas can run")
	flags.StringVar(&c.leaseNamespace, "leader-elect-namespace", "kube-system", "the lease's `namespace`")
	flags.DurationVar(&c.leaseDuration, "leader-elect-lease-duration", 15*time.Second, "how long after a leader stops another takes over")
}

func (c *config) validate() error {
	switch {
	case c.waveSize < 1:
		return errors.New("--wave-size must be at least 1")
	case c.reattachTimeout < 0:
		return errors.New("--reattach-timeout is negative")
	case c.leaseDuration < time.Second:
		return errors.New("--leader-elect-lease-duration must be at least 1s")
	}
	return errors.Join(c.retries.Validate(), c.cloud.Validate())
}

func (c *config) managerOptions() manager.Options {
	return manager.Options{
		Cache:                   cache.Options{DefaultTransform: cache.TransformStripManagedFields()},
		Metrics:                 metricsserver.Options{BindAddress: c.metricsAddress},
		LeaderElection:          c.leaderElect,
		LeaderElectionID:        operatorName,
		LeaderElectionNamespace: c.leaseNamespace,
		LeaseDuration:           &c.leaseDuration,
		RenewDeadline:           new(c.leaseDuration * 2 / 3),
		RetryPeriod:             new(c.leaseDuration / 8),
	}
}

func main() {
	var c config
	flags := flag.NewFlagSet(operatorName, flag.ExitOnError)
	c.addFlags(flags)
	_ = flags.Parse(os.Args[1:]) // It exits on an error.
	if flags.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "%s: %q is not a flag; see --help\n", operatorName, flags.Arg(0))
		os.Exit(2)
	}
	ctrllog.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	klog.SetSlogLogger(slog.Default())
	if err := run(signals.SetupSignalHandler(), &c); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", operatorName, err)
		os.Exit(1)
	}
}

// run connects to the cluster and the cloud, and returns when ctx ends.
func run(ctx context.Context, c *config) (err error) {
	if err := c.validate(); err != nil {
		return err
	}
	restConfig, err := clientcmd.BuildConfigFromFlags("", c.kubeconfig)
	if err != nil {
		return fmt.Errorf("--kubeconfig: %w", err)
	}
	restConfig.QPS = -1 // A wave's evictions must land together, and the server paces its clients.
	mgr, err := manager.New(restConfig, c.managerOptions())
	if err != nil {
		return err
	}
	// The CSI driver stays the only writer.
	opened, err := c.cloud.Open(ctx, &volumes.Options{ReadOnly: true, Hooks: metricHooks(metrics.Registry), Logger: slog.Default()})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, opened.Close(context.WithoutCancel(ctx))) }()
	if err := addController(ctx, mgr, opened.Client, c); err != nil {
		return err
	}
	return mgr.Start(ctx)
}
