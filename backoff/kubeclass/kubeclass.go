// Package kubeclass gives Kubernetes API errors a [backoff.Class].
package kubeclass

import (
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/attachkit/attachkit/backoff"
)

// Classify marks an error that is or wraps a Kubernetes API status, and records
// the delay that the server suggests as a Retry-After. A class or a Retry-After
// that err already has is kept, and other errors are returned unchanged.
//
//	Conflict   409 (Conflict, AlreadyExists)
//	Throttled  429
//	Blocked    401, 403
//	Permanent  400, 405, 406, 413, 415, 422
//	Transient  every other status
//
// NotFound is transient because it often means that a cache is behind, or that
// another controller has yet to create the object.
func Classify(err error) error {
	var status apierrors.APIStatus
	if !errors.As(err, &status) {
		return err
	}
	if _, set := backoff.RetryAfter(err); !set {
		if seconds, ok := apierrors.SuggestsClientDelay(err); ok && seconds > 0 {
			err = backoff.After(err, time.Duration(seconds)*time.Second)
		}
	}
	if backoff.ClassOf(err) != "" {
		return err
	}
	return backoff.Mark(err, classOf(err))
}

func classOf(err error) backoff.Class {
	switch {
	case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
		return backoff.Conflict
	case apierrors.IsTooManyRequests(err):
		return backoff.Throttled
	case apierrors.IsUnauthorized(err), apierrors.IsForbidden(err):
		return backoff.Blocked
	case apierrors.IsBadRequest(err), apierrors.IsInvalid(err), apierrors.IsMethodNotSupported(err),
		apierrors.IsNotAcceptable(err), apierrors.IsRequestEntityTooLargeError(err), apierrors.IsUnsupportedMediaType(err):
		return backoff.Permanent
	default:
		return backoff.Transient
	}
}
