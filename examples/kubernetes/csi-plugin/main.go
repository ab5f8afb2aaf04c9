// Command csi-plugin is a CSI controller plugin that attaches, detaches and lists
// volumes on any of the four clouds. Run it beside external-attacher, on the
// socket that they share. See docs/csi.md.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/attachkit/attachkit/examples/internal/cloud"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/csicontroller"
	"github.com/attachkit/attachkit/volumes/kube"
)

// shutdownTimeout fits a pod's default grace period of 30 s.
const shutdownTimeout = 20 * time.Second

type config struct {
	cloud         cloud.Config
	address, name string
	watch         bool
	kubeconfig    string
}

func (c *config) addFlags(flags *flag.FlagSet) {
	c.cloud.AddFlags(flags)
	flags.StringVar(&c.address, "csi-address", "/run/csi/socket", "`path` of the unix socket to serve")
	flags.StringVar(&c.name, "driver-name", "", "the CSI driver's `name` (default the cloud's usual one, to pair with its node plugin)")
	flags.BoolVar(&c.watch, "watch-attachments", false, "read the cluster's VolumeAttachments, so that ListVolumes is complete after a restart")
	flags.StringVar(&c.kubeconfig, "kubeconfig", "", "the cluster's `file`, for --watch-attachments (default the pod's service account)")
}

func main() {
	var c config
	flags := flag.NewFlagSet("csi-plugin", flag.ExitOnError)
	c.addFlags(flags)
	_ = flags.Parse(os.Args[1:]) // It exits on an error.
	if flags.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "csi-plugin: %q is not a flag; see --help\n", flags.Arg(0))
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	if err := run(ctx, &c, slog.Default()); err != nil {
		fmt.Fprintln(os.Stderr, "csi-plugin:", err)
		os.Exit(1)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, c *config, log *slog.Logger) error {
	path := strings.TrimPrefix(c.address, "unix://")
	if path == "" {
		return errors.New("--csi-address is empty")
	}
	opened, err := c.cloud.Open(ctx, &volumes.Options{Logger: log})
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	defer func() {
		// Closing the client first ends the calls in progress, which the server waits for.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
		defer cancel()
		if closeErr := opened.Close(ctx); closeErr != nil {
			log.Warn("stopped early; the next plugin will find any sent operations in the cloud", "error", closeErr)
		}
		defer context.AfterFunc(ctx, server.Stop)()
		server.GracefulStop()
	}()
	if opened.NoScope != nil {
		return opened.NoScope
	}

	p, err := newPlugin(ctx, c, opened.Client, csicontroller.Options{})
	if err != nil {
		return err
	}
	csi.RegisterIdentityServer(server, p)
	csi.RegisterControllerServer(server, p)
	listener, err := listen(path)
	if err != nil {
		return fmt.Errorf("--csi-address: %w", err)
	}
	log.Info("serving", "driver", p.name, "address", listener.Addr())
	return serve(ctx, server, listener)
}

// newPlugin adds what the flags ask for to opts.
func newPlugin(ctx context.Context, c *config, client *volumes.Client, opts csicontroller.Options) (*plugin, error) {
	p := &plugin{name: cmp.Or(c.name, kube.CSIDrivers(client.Provider())[0])}
	if client.Provider() == "gcepd" { // The one cloud that attaches read-only.
		opts.Capabilities = append(opts.Capabilities, csi.ControllerServiceCapability_RPC_PUBLISH_READONLY)
	}
	if c.kubeconfig != "" && !c.watch {
		return nil, errors.New("--kubeconfig needs --watch-attachments")
	}
	if c.watch {
		cluster, err := connect(c.kubeconfig)
		if err != nil {
			return nil, fmt.Errorf("--watch-attachments: %w", err)
		}
		opts.Known = watchAttachments(ctx, cluster, p.name)
	}
	var err error
	p.Server, err = csicontroller.New(client, &opts)
	return p, err
}

// serve returns when ctx ends, and leaves the server for the caller to stop.
func serve(ctx context.Context, server *grpc.Server, listener net.Listener) error {
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}
