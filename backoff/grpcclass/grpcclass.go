// Package grpcclass gives gRPC errors a [backoff.Class], following the recovery
// advice of the CSI specification. It is a package of its own so that programs
// without gRPC do not compile it.
package grpcclass

import (
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/attachkit/attachkit/backoff"
)

// Classify marks an error that is or wraps a gRPC status, and records its
// RetryInfo as a Retry-After. A class or a Retry-After that err already has is
// kept, and other errors are returned unchanged.
//
//	Conflict   ABORTED
//	Throttled  RESOURCE_EXHAUSTED with RetryInfo
//	Blocked    RESOURCE_EXHAUSTED, PERMISSION_DENIED, UNAUTHENTICATED
//	Permanent  INVALID_ARGUMENT, ALREADY_EXISTS, OUT_OF_RANGE, UNIMPLEMENTED
//	Transient  every other code
//
// NOT_FOUND and FAILED_PRECONDITION are transient because CSI asks for
// exponential backoff: a volume that is published elsewhere is usually about to
// be released.
func Classify(err error) error {
	s, ok := status.FromError(err)
	if !ok || s.Code() == codes.OK {
		return err
	}
	delay, hasDelay := retryInfo(s)
	if _, set := backoff.RetryAfter(err); hasDelay && !set {
		err = backoff.After(err, delay)
	}
	if backoff.ClassOf(err) != "" {
		return err
	}
	return backoff.Mark(err, classOf(s.Code(), hasDelay))
}

func classOf(code codes.Code, hasDelay bool) backoff.Class {
	switch code {
	case codes.Aborted:
		return backoff.Conflict
	case codes.ResourceExhausted:
		if hasDelay {
			return backoff.Throttled
		}
		return backoff.Blocked // In CSI it means a full node or an exhausted quota.
	case codes.PermissionDenied, codes.Unauthenticated:
		return backoff.Blocked
	case codes.InvalidArgument, codes.AlreadyExists, codes.OutOfRange, codes.Unimplemented:
		return backoff.Permanent
	default:
		return backoff.Transient
	}
}

func retryInfo(s *status.Status) (time.Duration, bool) {
	for _, detail := range s.Details() {
		if info, ok := detail.(*errdetails.RetryInfo); ok && info.GetRetryDelay().IsValid() {
			return info.GetRetryDelay().AsDuration(), true
		}
	}
	return 0, false
}
