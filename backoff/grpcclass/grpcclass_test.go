package grpcclass_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/grpcclass"
)

func TestEveryCode(t *testing.T) {
	want := map[codes.Code]backoff.Class{
		codes.Canceled: backoff.Transient, codes.Unknown: backoff.Transient,
		codes.InvalidArgument: backoff.Permanent, codes.DeadlineExceeded: backoff.Transient,
		codes.NotFound: backoff.Transient, codes.AlreadyExists: backoff.Permanent,
		codes.PermissionDenied: backoff.Blocked, codes.ResourceExhausted: backoff.Blocked,
		codes.FailedPrecondition: backoff.Transient, codes.Aborted: backoff.Conflict,
		codes.OutOfRange: backoff.Permanent, codes.Unimplemented: backoff.Permanent,
		codes.Internal: backoff.Transient, codes.Unavailable: backoff.Transient,
		codes.DataLoss: backoff.Transient, codes.Unauthenticated: backoff.Blocked,
		17: backoff.Transient,
	}
	for code := codes.Canceled; code <= 17; code++ {
		err := fmt.Errorf("publish: %w", status.Error(code, "no"))
		got := grpcclass.Classify(err)
		if _, delayed := backoff.RetryAfter(got); delayed || backoff.ClassOf(got) != want[code] ||
			status.Code(got) != code || got.Error() != err.Error() {
			t.Errorf("%v became %q with class %q, want %q and nothing else changed", code, got, backoff.ClassOf(got), want[code])
		}
	}
}

func TestRetryInfo(t *testing.T) {
	withDelay := func(code codes.Code, delay *durationpb.Duration) error {
		s, err := status.New(code, "no").WithDetails(&errdetails.ErrorInfo{}, &errdetails.RetryInfo{RetryDelay: delay})
		if err != nil {
			t.Fatal(err)
		}
		return fmt.Errorf("publish: %w", s.Err())
	}
	minute := durationpb.New(time.Minute)
	for i, tc := range []struct {
		err   error
		class backoff.Class
		after time.Duration
	}{
		{withDelay(codes.ResourceExhausted, minute), backoff.Throttled, time.Minute},
		{withDelay(codes.ResourceExhausted, nil), backoff.Blocked, 0},
		{withDelay(codes.Unavailable, minute), backoff.Transient, time.Minute},
		{backoff.Mark(withDelay(codes.Unavailable, minute), backoff.Blocked), backoff.Blocked, time.Minute},
		{backoff.After(withDelay(codes.Aborted, minute), time.Hour), backoff.Conflict, time.Hour},
	} {
		got := grpcclass.Classify(tc.err)
		if after, _ := backoff.RetryAfter(got); after != tc.after || backoff.ClassOf(got) != tc.class {
			t.Errorf("%d: %q after %v, want %q after %v", i, backoff.ClassOf(got), after, tc.class, tc.after)
		}
	}
}

func TestOtherErrorsAreUnchanged(t *testing.T) {
	for _, err := range []error{nil, errors.New("plain")} {
		if got := grpcclass.Classify(err); !errors.Is(got, err) || backoff.ClassOf(got) != "" {
			t.Errorf("%v became %v with class %q", err, got, backoff.ClassOf(got))
		}
	}
}

func ExampleClassify() {
	fmt.Println(backoff.ClassOf(grpcclass.Classify(status.Error(codes.Aborted, "operation pending"))))
	fmt.Println(backoff.ClassOf(grpcclass.Classify(status.Error(codes.Unimplemented, "no such call"))))
	// Output:
	// conflict
	// permanent
}
