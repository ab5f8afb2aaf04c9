package ebssim_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/attachkit/attachkit/internal/sim/ebssim"
)

func TestFailedForcedDetachLeavesAnEarlierOneRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cloud := ebssim.New(ebssim.Options{Outcome: func(op ebssim.Operation) ebssim.Outcome {
			if op.Force {
				return ebssim.Outcome{Takes: time.Second, Fails: true}
			}
			return ebssim.Outcome{Takes: time.Minute}
		}})
		defer cloud.Close()
		node, volume := cloud.AddNode("node"), cloud.AddVolume("volume")
		if err := cloud.Attach(node, volume); err != nil {
			t.Fatal(err)
		}
		for _, force := range []bool{false, true} {
			input := &ec2.DetachVolumeInput{InstanceId: new(string(node)), VolumeId: new(string(volume)), Force: &force}
			if _, err := cloud.Client().DetachVolume(t.Context(), input); err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(30 * time.Second)
		if status := cloud.Status(node, volume); status != "detaching" {
			t.Errorf("the volume is %q while its first detach runs", status)
		}
	})
}
