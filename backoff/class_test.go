package backoff_test

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"
	"time"

	"github.com/attachkit/attachkit/backoff"
)

func marked(class backoff.Class) error { return backoff.Mark(errBoom, class) }

func TestClassOf(t *testing.T) {
	for name, tc := range map[string]struct {
		err  error
		want backoff.Class
	}{
		"nil":                    {nil, ""},
		"plain":                  {errBoom, ""},
		"wrapped":                {fmt.Errorf("x: %w", backoff.InScope(backoff.After(marked(backoff.Blocked), 1), "s")), backoff.Blocked},
		"outermost wins":         {backoff.Mark(marked(backoff.Throttled), backoff.Permanent), backoff.Permanent},
		"empty class is no mark": {backoff.Mark(marked(backoff.Conflict), ""), backoff.Conflict},
		"joined throttle":        {errors.Join(marked(backoff.Conflict), marked(backoff.Throttled)), backoff.Throttled},
		"joined conflict":        {errors.Join(marked(backoff.Conflict), marked(backoff.Transient)), backoff.Conflict},
		"joined transient":       {errors.Join(marked("mine"), marked(backoff.Transient)), backoff.Transient},
		"joined custom":          {errors.Join(marked(backoff.Blocked), marked("mine")), "mine"},
		"joined blocked":         {errors.Join(marked(backoff.Permanent), marked(backoff.Blocked)), backoff.Blocked},
		"joined unclassified":    {errors.Join(errBoom, errBoom), ""},
	} {
		if got := backoff.ClassOf(tc.err); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestRetryAfter(t *testing.T) {
	minute, hour := backoff.After(errBoom, time.Minute), backoff.After(errBoom, time.Hour)
	for name, tc := range map[string]struct {
		err   error
		want  time.Duration
		found bool
	}{
		"nil":            {nil, 0, false},
		"plain":          {marked(backoff.Throttled), 0, false},
		"wrapped":        {fmt.Errorf("x: %w", backoff.Mark(minute, backoff.Blocked)), time.Minute, true},
		"outermost wins": {backoff.After(hour, time.Second), time.Second, true},
		"negative":       {backoff.After(errBoom, -time.Second), 0, true},
		"joined":         {errors.Join(minute, hour, errBoom), time.Hour, true},
		"joined without": {errors.Join(errBoom, errBoom), 0, false},
	} {
		if got, found := backoff.RetryAfter(tc.err); got != tc.want || found != tc.found {
			t.Errorf("%s: got %v, %v, want %v, %v", name, got, found, tc.want, tc.found)
		}
	}
}

func TestAnnotationsAreTransparent(t *testing.T) {
	annotate := func(err error) error {
		return backoff.InScope(backoff.After(backoff.Mark(err, backoff.Throttled), time.Second), "vm")
	}
	if err := annotate(nil); err != nil {
		t.Errorf("nil became %v", err)
	}
	cause := &fs.PathError{Op: "open", Path: "p", Err: errBoom}
	err := annotate(cause)
	if got, _ := errors.AsType[*fs.PathError](err); got != cause || !errors.Is(err, errBoom) || err.Error() != cause.Error() {
		t.Errorf("%q hides its cause %q", err, cause)
	}
}
