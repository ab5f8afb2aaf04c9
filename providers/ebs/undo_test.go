package ebs_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/internal/testrig"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

// sidecarDeadline is external-attacher's default timeout.
const sidecarDeadline = 15 * time.Second

func firstAttachSticks() ebssim.Options {
	var stuck string
	return ebssim.Options{Outcome: func(op ebssim.Operation) ebssim.Outcome {
		if op.Action == ebssim.AttachVolume && (stuck == "" || stuck == op.Device) {
			stuck = op.Device
			return ebssim.Outcome{Takes: ebssim.Forever}
		}
		return ebssim.Outcome{Takes: 2 * time.Second}
	}}
}

// https://github.com/kubernetes-sigs/aws-ebs-csi-driver/issues/795
func TestStuckAttachIsRedoneUnderAnotherName(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart=", restart), func(t *testing.T) {
			simulate(t, firstAttachSticks(), func(r *rig) {
				node, volume := r.node(), r.volume()
				took := testrig.Timed(func() {
					if restart {
						r.WantErr(r.attach(r.Within(time.Minute), node, volume).Err, volumes.ErrUnconfirmed, backoff.Conflict)
						r.restart()
					}
					r.mustAttach(node, volume)
				})
				attaches, detaches := r.sent(ebssim.AttachVolume), r.sent(ebssim.DetachVolume)
				if took < 90*time.Second || took > 110*time.Second || len(attaches) != 2 || len(detaches) != 1 || detaches[0].Force {
					r.Errorf("took %v, with %v and %v", took, attaches, detaches)
				}
			})
		})
	}
}

func TestLateCureDoesNotEndTheNextAttachment(t *testing.T) {
	simulate(t, firstAttachSticks(), func(r *rig) {
		node, volume := r.node(), r.volume()
		r.FaultNth(ebssim.DetachVolume, 1, volumestest.Fault{Kind: volumestest.ServeLate, Delay: 25 * time.Second})
		r.mustAttach(node, volume)
		time.Sleep(time.Minute)
		r.WantHolders(volume, node)
	})
}

func TestLateCureDoesNotEndAnAttachThatCameUnstuck(t *testing.T) {
	slow := true
	opts := ebssim.Options{Outcome: func(op ebssim.Operation) ebssim.Outcome {
		if op.Action == ebssim.AttachVolume && slow {
			slow = false
			return ebssim.Outcome{Takes: 105 * time.Second} // It ends while the lost detach is on its way.
		}
		return ebssim.Outcome{Takes: 2 * time.Second}
	}}
	simulate(t, opts, func(r *rig) {
		node, volume := r.node(), r.volume()
		r.FaultNth(ebssim.DetachVolume, 1, volumestest.Fault{Kind: volumestest.ServeLate, Delay: 25 * time.Second})
		r.mustAttach(node, volume)
		time.Sleep(time.Minute)
		if r.WantHolders(volume, node); len(r.sent(ebssim.DetachVolume)) != 1 {
			r.Errorf("detaches: %v", r.sent(ebssim.DetachVolume))
		}
	})
}

func TestStuckAttachIsNotCuredWithoutACaller(t *testing.T) {
	for name, test := range map[string]struct {
		leavesAfter time.Duration
		detaches    int
		status      string
	}{
		"BeforeTheCure": {sidecarDeadline, 0, "attaching"},
		"DuringTheCure": {time.Hour, 1, ""},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, firstAttachSticks(), func(r *rig) {
				node, volume := r.node(), r.volume()
				ctx, leave := context.WithTimeout(r.Ctx, test.leavesAfter)
				defer leave()
				r.cloud.SetFaults(func(request volumestest.Request) volumestest.Fault {
					if request.Op == ebssim.DetachVolume {
						time.AfterFunc(time.Second, leave)
					}
					return volumestest.Fault{}
				})
				if err := r.attach(ctx, node, volume).Err; !errors.Is(err, volumes.ErrUnconfirmed) {
					r.Errorf("got %v", err)
				}
				time.Sleep(time.Hour)
				if r.wantWrites(1, test.detaches); r.cloud.Status(node, volume) != test.status {
					r.Errorf("the volume is %q", r.cloud.Status(node, volume))
				}
				r.mustAttach(node, volume)
				r.wantWrites(2, 1)
			})
		})
	}
}

// The sidecar waits between its calls, from a second up to five minutes, so nobody may be
// asking when the attach becomes overdue.
func TestStuckAttachIsCuredWhileASidecarAsks(t *testing.T) {
	for name, test := range map[string]struct {
		firstPause, longestPause, limit time.Duration
		restarts                        bool
	}{
		"AtOnce":      {limit: 110 * time.Second},
		"BackingOff":  {firstPause: time.Second, longestPause: 5 * time.Minute, limit: 2 * time.Minute},
		"EveryMinute": {firstPause: time.Minute, longestPause: time.Minute, limit: 165 * time.Second},
		"Seldom":      {firstPause: 5 * time.Minute, longestPause: 5 * time.Minute, limit: 330 * time.Second},
		"Restarting":  {firstPause: time.Minute, longestPause: time.Minute, limit: 165 * time.Second, restarts: true},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, firstAttachSticks(), func(r *rig) {
				node, volume, start := r.node(), r.volume(), time.Now()
				result := r.attach(r.Within(sidecarDeadline), node, volume)
				for pause := test.firstPause; result.Err != nil && time.Since(start) < time.Hour; pause = min(2*pause, test.longestPause) {
					if time.Sleep(pause); test.restarts {
						r.restart()
					}
					result = r.attach(r.Within(sidecarDeadline), node, volume)
				}
				r.wantTrue(result, node, volume, volumes.Attached)
				r.Logf("cured after %v", time.Since(start))
				if r.wantWrites(2, 1); time.Since(start) > test.limit {
					r.Errorf("want at most %v", test.limit)
				}
			})
		})
	}
}

func TestAttachThatAlwaysSticksIsGivenUp(t *testing.T) {
	sticks := func(op ebssim.Operation) ebssim.Outcome {
		if op.Action == ebssim.AttachVolume {
			return ebssim.Outcome{Takes: ebssim.Forever}
		}
		return ebssim.Outcome{Takes: time.Second}
	}
	simulate(t, ebssim.Options{Outcome: sticks}, func(r *rig) {
		err := r.attach(r.Ctx, r.node(), r.volume()).Err
		r.WantErr(err, nil, backoff.Blocked)
		r.WantText(err, "reboot")
		r.wantWrites(3, 3)
	})
}

func TestStartingInstanceKeepsItsVolumes(t *testing.T) {
	for name, opts := range map[string]ebssim.Options{
		"Quick":               {StartTime: 20 * time.Second},
		"Slow":                {StartTime: 5 * time.Minute},
		"DataVolumesComeLast": {StartTime: 20 * time.Second, AttachingAfterStart: 5 * time.Minute},
		"StaleInstance": {StartTime: 20 * time.Second, Lag: func(action string) time.Duration {
			return map[string]time.Duration{ebssim.DescribeInstances: 15 * time.Second}[action]
		}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, opts, func(r *rig) {
				node := r.node()
				volume := r.attached(node)
				time.Sleep(24 * time.Hour)
				r.Must(r.cloud.StopNode(node))
				time.Sleep(time.Minute)
				r.Must(r.cloud.StartNode(node))
				if got := r.verify(node, volume).Volumes[volume]; got.State == volumes.Detached || r.cloud.Status(node, volume) != "attaching" {
					r.Errorf("verified as %v, while EC2 shows it %q", got.State, r.cloud.Status(node, volume))
				}
				r.mustAttach(node, volume)
				r.wantWrites(0, 0)
			})
		})
	}
}

func TestAttachThatSticksAfterAStartIsCured(t *testing.T) {
	simulate(t, firstAttachSticks(), func(r *rig) {
		node := r.node()
		r.Must(errors.Join(r.cloud.StopNode(node), r.cloud.StartNode(node)))
		time.Sleep(10 * time.Second)
		if took := testrig.Timed(func() { r.mustAttach(node, r.volume()) }); took > 110*time.Second {
			r.Errorf("took %v", took)
		}
	})
}

func TestStartExplainsAStuckAttachForHalfAnHour(t *testing.T) {
	simulate(t, firstAttachSticks(), func(r *rig) {
		node, volume := r.node(), r.volume()
		r.attach(r.Within(sidecarDeadline), node, volume)
		r.Must(errors.Join(r.cloud.StopNode(node), r.cloud.StartNode(node)))
		time.Sleep(28 * time.Minute)
		r.attach(r.Within(time.Minute), node, volume)
		r.wantWrites(1, 0)
		time.Sleep(5 * time.Minute)
		r.mustAttach(node, volume)
		r.wantWrites(2, 1)
	})
}

func TestSlowAttachIsNotStuckByAnotherClock(t *testing.T) {
	simulate(t, ebssim.Options{OperationTime: time.Minute, ClockBehind: 4 * time.Minute}, func(r *rig) {
		node, volume := r.node(), r.volume()
		r.attach(r.Within(sidecarDeadline), node, volume)
		r.restart()
		r.mustAttach(node, volume)
		r.wantWrites(1, 0)
	})
}

func TestAttachThatReplacedAStuckOneIsNotStuck(t *testing.T) {
	simulate(t, firstAttachSticks(), func(r *rig) {
		node, volume, other := r.node(), r.volume(), r.newClient(nil)
		time.AfterFunc(80*time.Second, func() {
			r.cloud.Configure(func(o *ebssim.Options) { o.Outcome, o.OperationTime = nil, time.Minute })
			_ = r.cloud.Detach(node, volume)
			_, _ = other.AttachOne(r.Ctx, volumes.AttachRequest{Node: node, Volume: volume, Options: ebs.AttachOptions{Device: "/dev/sdf"}})
		})
		r.mustAttach(node, volume)
		r.wantWrites(2, 0)
	})
}

func TestCureThatWaitsForQuotaLooksAgain(t *testing.T) {
	slow := func(op ebssim.Operation) ebssim.Outcome {
		if op.Action == ebssim.AttachVolume {
			return ebssim.Outcome{Takes: 2 * time.Minute}
		}
		return ebssim.Outcome{Takes: time.Second}
	}
	simulate(t, ebssim.Options{Outcome: slow}, func(r *rig) {
		r.Client = r.newClient(&ebs.Options{WriteQuota: backoff.Bucket{Burst: 1, Rate: 1.0 / 150}})
		node := r.node()
		r.mustDetach(node, r.attached(node)) // The next detach has its turn after the attach has ended.
		r.mustAttach(node, r.volume())
		r.wantWrites(1, 1)
	})
}

func TestCureThatWaitsOutAThrottleLooksAgain(t *testing.T) {
	for takes := 91 * time.Second; takes < 110*time.Second; takes += time.Second {
		outcome := func(op ebssim.Operation) ebssim.Outcome {
			if op.Action == ebssim.AttachVolume {
				return ebssim.Outcome{Takes: takes}
			}
			return ebssim.Outcome{Takes: time.Second}
		}
		simulate(t, ebssim.Options{Outcome: outcome}, func(r *rig) {
			node, volume, other := r.node(), r.volume(), r.node()
			spare, ends, throttled := r.attached(other), time.Now().Add(takes), false
			r.cloud.SetFaults(func(request volumestest.Request) (fault volumestest.Fault) {
				switch late := time.Since(ends); {
				case request.Op != ebssim.DetachVolume:
				case request.Node == other && !throttled:
					throttled, fault.Kind, fault.RetryAfter = true, volumestest.Throttle, 4500*time.Millisecond
				case request.Node == node && late > time.Second && late < time.Minute:
					r.Errorf("a cure came %v after the attach had ended", late)
				}
				return fault
			})
			var background sync.WaitGroup
			defer background.Wait()
			background.Go(func() {
				time.Sleep(takes - 3*time.Second)
				r.mustDetach(other, spare)
			})
			r.attach(r.Within(3*time.Minute), node, volume)
		})
	}
}
