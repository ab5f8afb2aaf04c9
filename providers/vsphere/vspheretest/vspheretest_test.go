package vspheretest_test

import (
	"context"
	"fmt"
	"log"
	"testing"

	"github.com/attachkit/attachkit/providers/vsphere/vspheretest"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/drivertest"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestConformance(t *testing.T) {
	drivertest.Run(t, drivertest.Harness{New: func(_ *testing.T, timing drivertest.Timing) volumestest.Simulator {
		return vspheretest.New(&vspheretest.Options{RoundTrip: timing.RoundTrip, OperationTime: timing.OperationTime})
	}})
}

func Example() {
	ctx := context.Background()
	cloud := vspheretest.New(&vspheretest.Options{CNS: true})
	defer cloud.Close()
	driver, err := cloud.Driver(nil)
	if err != nil {
		log.Fatal(err)
	}
	client, err := volumes.New(driver, nil)
	if err != nil {
		log.Fatal(err)
	}

	volume := cloud.AddSharedVolume("quorum")
	cloud.DropSessions()
	_, err = client.Attach(ctx, []volumes.AttachRequest{
		{Node: cloud.AddNode("a"), Volume: volume, Shared: true},
		{Node: cloud.AddNode("b"), Volume: volume, Shared: true},
	})
	holders, _ := cloud.Holders(volume)
	fmt.Println(len(holders), "holders after", cloud.Traffic().ByOp["Login"], "login")
	fmt.Println(err, client.Shutdown(ctx))
	// Output:
	// 2 holders after 1 login
	// <nil> <nil>
}
