package volumes_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// exampleClient has node-1, which holds vol-a, an empty node-2, and a free vol-b.
func exampleClient() *volumes.Client {
	cloud := volumestest.New(nil)
	cloud.AddNode("node-2")
	cloud.AddVolume("vol-b")
	if err := cloud.Attach(cloud.AddNode("node-1"), cloud.AddVolume("vol-a")); err != nil {
		log.Fatal(err)
	}
	client, err := volumes.New(cloud.Driver(), nil)
	if err != nil {
		log.Fatal(err)
	}
	return client
}

func ExampleNew() {
	client, err := volumes.New(volumestest.New(nil).Driver(), &volumes.Options{
		Caps: volumes.Caps{PerGroup: 8},
		Hooks: volumes.Hooks{
			Call: func(e volumes.CallEvent) { fmt.Println("called", e.Op) },
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	ctx := context.Background()
	if _, err := client.List(ctx, nil); err != nil {
		log.Fatal(err)
	}
	fmt.Println(client.Stats().Calls, client.Shutdown(ctx))
	// Output:
	// called List
	// 1 <nil>
}

func ExampleClient_Verify() {
	ctx, client := context.Background(), exampleClient()

	report, err := client.Verify(ctx, []volumes.Query{
		{Node: "node-1", Volumes: []volumes.VolumeID{"vol-a", "vol-b"}},
		{Node: "node-9", Volumes: []volumes.VolumeID{"vol-c"}},
	})
	if err != nil {
		log.Fatal(err) // No node could be answered for.
	}
	fmt.Println(report.Volume("node-1", "vol-a").State) // attached
	fmt.Println(report.Volume("node-1", "vol-b").State) // detached
	fmt.Println(report.Nodes["node-9"].State)           // gone
	// Output:
	// attached
	// detached
	// gone
}

func ExampleClient_Attach() {
	ctx, client := context.Background(), exampleClient()

	report, err := client.Attach(ctx, []volumes.AttachRequest{
		{Node: "node-2", Volume: "vol-a"},
		{Node: "node-2", Volume: "vol-b"},
	})
	if held, ok := errors.AsType[*volumes.HeldError](err); ok {
		fmt.Println("held by", held.Holders, "class", backoff.ClassOf(err))
	}
	fmt.Println("vol-b is at", report.Volume("node-2", "vol-b").Device)
	// Output:
	// held by [node-1] class conflict
	// vol-b is at disk0
}

func ExampleClient_AttachOne() {
	result, err := exampleClient().AttachOne(context.Background(), volumes.AttachRequest{Node: "node-1", Volume: "vol-b"})
	fmt.Println(result.State, result.Device, err)
	// Output: attached disk1 <nil>
}

func ExampleClient_Detach() {
	report, err := exampleClient().Detach(context.Background(), []volumes.DetachRequest{{Node: "node-1", Volume: "vol-a"}})
	fmt.Println(report.Volume("node-1", "vol-a").State, err)
	// Output: detached <nil>
}

func ExampleClient_Move() {
	report, err := exampleClient().Move(context.Background(), []volumes.MoveRequest{{Volume: "vol-a", From: "node-1", To: "node-2"}})
	fmt.Println(report.Volume("node-1", "vol-a").State, report.Volume("node-2", "vol-a").State, err)
	// Output: detached attached <nil>
}

func ExampleClient_List() {
	report, err := exampleClient().List(context.Background(), nil)
	if err != nil {
		log.Fatal(err) // Nodes may be missing.
	}
	for volume, result := range report.Nodes["node-1"].Volumes {
		fmt.Println(volume, result.State, result.DeleteWithNode)
	}
	// Output: vol-a attached false
}

func ExampleClient_WaitDetached() {
	client := exampleClient()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	_, err := client.WaitDetached(ctx,
		[]volumes.Query{{Node: "node-1", AllVolumes: true}},
		&volumes.WaitOptions{Ignore: []volumes.VolumeID{"vol-a"}})
	fmt.Println(err)
	// Output: <nil>
}
