package gcepdtest_test

import (
	"context"
	"fmt"
	"log"

	"github.com/attachkit/attachkit/providers/gcepd/gcepdtest"
	"github.com/attachkit/attachkit/volumes"
)

func ExampleCloud_AddSharedVolume() {
	cloud := gcepdtest.New(nil)
	defer cloud.Close()
	a, b, quorum := cloud.AddNode("a"), cloud.AddNode("b"), cloud.AddSharedVolume("quorum")
	driver, err := cloud.Driver(nil)
	if err != nil {
		log.Fatal(err)
	}
	client, err := volumes.New(driver, nil)
	if err != nil {
		log.Fatal(err)
	}

	_, err = client.Attach(context.Background(), []volumes.AttachRequest{
		{Node: a, Volume: quorum, Shared: true},
		{Node: b, Volume: quorum, Shared: true},
	})
	holders, _ := cloud.Holders(quorum)
	fmt.Println(len(holders), err)
	// Output: 2 <nil>
}
