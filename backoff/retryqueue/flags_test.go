package retryqueue_test

import (
	"flag"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/retryqueue"
)

func parse(args string) (backoff.Policy, error) {
	policy := backoff.Policy{ByClass: map[backoff.Class]backoff.Curve{"mine": {}}}
	flags := flag.NewFlagSet("test", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	retryqueue.AddFlags(flags, &policy)
	if err := flags.Parse(strings.Fields(args)); err != nil {
		return policy, err
	}
	return policy, policy.Validate()
}

func TestFlags(t *testing.T) {
	for args, want := range map[string]map[backoff.Class]string{
		"":                             {"": "1s 5m0s", backoff.Conflict: "250ms 1m0s"},
		"--retry-interval-start=500ms": {"": "500ms 5m0s", backoff.Conflict: "500ms 5m0s", backoff.Permanent: "10m0s 1h0m0s"},
		"--retry-interval-start=10m --retry-interval-max=20m": {backoff.Transient: "10m0s 20m0s", backoff.Blocked: "30s 10m0s"},
		"--retry-interval-class=permanent=1h:6h,mine=2s:3s --retry-interval-max=1m --retry-interval-class=unclassified=4s:5s": {
			backoff.Permanent: "1h0m0s 6h0m0s", "mine": "2s 3s", "": "4s 5s", backoff.Transient: "1s 1m0s",
		},
	} {
		policy, err := parse(args)
		if err != nil {
			t.Errorf("%q: %v", args, err)
		}
		for class, curve := range want {
			if c := policy.Curve(class); fmt.Sprint(c.Initial, c.Max) != curve {
				t.Errorf("%q: class %q has %v to %v, want %s", args, class, c.Initial, c.Max, curve)
			}
		}
	}
}

func TestFlagsRejectNonsense(t *testing.T) {
	for args, want := range map[string]string{
		"--retry-interval-start=-1s":                        "must be positive",
		"--retry-interval-max=0":                            "must be positive",
		"--retry-interval-max=soon":                         "invalid duration",
		"--retry-interval-start=10m":                        "10m0s is above the maximum 5m0s",
		"--retry-interval-max=1s --retry-interval-start=2s": "2s is above the maximum 1s",
		"--retry-interval-class=conflict=2s:1s":             "start 2s is above max 1s",
		"--retry-interval-class=conflict=-2s:1s":            "must be positive",
		"--retry-interval-class=conflict=1s:":               "invalid duration",
		"--retry-interval-class=conflict=1s":                "class=start:max",
		"--retry-interval-class=clash=1s:2s":                `unknown class "clash"`,
		"--retry-interval-class==1s:2s":                     `unknown class ""`,
	} {
		if _, err := parse(args); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", args, err, want)
		}
	}
}

func TestOptionsRejectNonsense(t *testing.T) {
	for want, opts := range map[string]*options{
		"MinGap":         {MinGap: -1},
		"Expiry":         {Expiry: -1},
		"DrainTimeout":   {DrainTimeout: -1},
		"needs a Name":   {MetricsProvider: &metrics{}},
		"Classifiers[0]": {Classifiers: []retryqueue.Classifier{nil}},
		"default curve":  {Policy: backoff.Policy{Default: backoff.Curve{Initial: -1}}},
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) || got != fmt.Sprint(opts.Validate()) {
					t.Errorf("New panicked with %q and Validate said %q", got, opts.Validate())
				}
			}()
			retryqueue.New(opts)
		})
	}
}
