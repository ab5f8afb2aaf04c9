package main

import (
	"context"
	"flag"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/attachkit/attachkit/examples/internal/cloud"
	"github.com/attachkit/attachkit/volumes"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// shortTempDir keeps a socket's path within the system's limit.
func shortTempDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "csi")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

func runSimulated(ctx context.Context, args ...string) error {
	var c config
	flags := flag.NewFlagSet("test", flag.ContinueOnError)
	c.addFlags(flags)
	if err := flags.Parse(append(args, "--simulate")); err != nil {
		return err
	}
	return run(ctx, &c, slog.New(slog.DiscardHandler))
}

func TestServesUntilStopped(t *testing.T) {
	for _, provider := range cloud.Providers() {
		t.Run(provider, func(t *testing.T) {
			t.Parallel()
			socket := filepath.Join(shortTempDir(t), "csi.sock")
			ctx, stop := context.WithTimeout(t.Context(), time.Minute)
			defer stop()
			ended := make(chan error, 1)
			go func() { ended <- runSimulated(ctx, "--cloud", provider, "--csi-address", "unix://"+socket) }()

			conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
			must(t, err)
			defer func() { _ = conn.Close() }()
			info, err := csi.NewIdentityClient(conn).GetPluginInfo(ctx, &csi.GetPluginInfoRequest{}, grpc.WaitForReady(true))
			if must(t, err); !strings.Contains(info.GetName(), "csi.") {
				t.Errorf("the driver's name is %q", info.GetName())
			}

			controller := csi.NewControllerClient(conn)
			capabilities, err := controller.ControllerGetCapabilities(ctx, &csi.ControllerGetCapabilitiesRequest{})
			if must(t, err); strings.Contains(capabilities.String(), "PUBLISH_READONLY") != (provider == "gcepd") {
				t.Errorf("the capabilities are %v", capabilities)
			}
			list := func() []*csi.ListVolumesResponse_Entry {
				response, err := controller.ListVolumes(ctx, &csi.ListVolumesRequest{})
				must(t, err)
				return response.GetEntries()
			}
			before := list()
			_, err = controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{
				VolumeId: before[0].GetVolume().GetVolumeId(), NodeId: before[0].GetStatus().GetPublishedNodeIds()[0],
			})
			if must(t, err); len(list()) != len(before)-1 {
				t.Error("the volume is still listed")
			}

			stop()
			must(t, <-ended)
			if _, err := os.Lstat(socket); !os.IsNotExist(err) {
				t.Errorf("the socket is left: %v", err)
			}
		})
	}
}

func TestBadFlags(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent", "file")
	for want, args := range map[string][]string{
		"want one of":               {"--cloud", "aws"},
		"--csi-address":             {"--csi-address", absent},
		"--csi-address is empty":    {"--csi-address", ""},
		"needs --watch-attachments": {"--kubeconfig", absent},
		"--watch-attachments: ":     {"--watch-attachments", "--kubeconfig", absent},
	} {
		if err := runSimulated(t.Context(), args...); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestListenReplacesOnlyADeadSocket(t *testing.T) {
	path := filepath.Join(shortTempDir(t), "csi.sock")
	first, err := listen(path)
	must(t, err)
	if _, err := listen(path); err == nil {
		t.Error("took over a live socket")
	}
	first.(*net.UnixListener).SetUnlinkOnClose(false)
	must(t, first.Close())
	second, err := listen(path)
	must(t, err)
	must(t, second.Close())

	must(t, os.WriteFile(path, []byte("kept"), 0o600))
	_, err = listen(path)
	if text, _ := os.ReadFile(path); err == nil || string(text) != "kept" {
		t.Errorf("replaced a file: %v", err)
	}
}

func TestKnownAttachmentsHaveTheSidecarsSpelling(t *testing.T) {
	attachment := func(name, driver, pv, nodeID string) *storagev1.VolumeAttachment {
		return &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{"csi.alpha.kubernetes.io/node-id": nodeID}},
			Spec: storagev1.VolumeAttachmentSpec{
				Attacher: driver, NodeName: "node", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv},
			},
		}
	}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "ours", VolumeHandle: "Disk-A"}
	synctest.Test(t, func(t *testing.T) {
		known := watchAttachments(t.Context(), fake.NewClientset(pv,
			attachment("good", "ours", "pv", "Node-1"), attachment("foreign", "theirs", "pv", "Node-2"),
			attachment("new", "ours", "pv", ""), attachment("orphan", "ours", "absent", "Node-3"),
		), "ours")
		time.Sleep(time.Second)
		got, err := known(t.Context())
		if want := []volumes.Query{{Node: "Node-1", Volumes: []volumes.VolumeID{"Disk-A"}}}; err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("got %v, %v; want %v", got, err, want)
		}
	})
}
