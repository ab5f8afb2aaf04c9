package volumestest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func Example() {
	cloud := volumestest.New(nil)
	node, volume := cloud.AddNode("node-1"), cloud.AddVolume("data")
	cloud.SetFaults(func(r volumestest.Request) volumestest.Fault {
		if r.Write {
			return volumestest.Fault{Kind: volumestest.Deny}
		}
		return volumestest.Fault{}
	})
	client, err := volumes.New(cloud.Driver(), nil)
	if err != nil {
		log.Fatal(err)
	}

	_, err = client.AttachOne(context.Background(), volumes.AttachRequest{Node: node, Volume: volume})
	fmt.Println(err, backoff.ClassOf(err), cloud.Traffic().Writes)
	// Output: permission denied blocked 1
}
