package vsphere

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"time"

	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/task"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// slowRetry is the wait after a conflict that lasts until someone acts.
const slowRetry = time.Minute

var (
	errNoSession = errors.New("no session")
	errLogin     = errors.New("login failed")
)

// classify gives an error from govmomi a class and a short text.
func classify(op string, err error) error {
	if err == nil {
		return nil
	}
	class, text, cause := backoff.Transient, err.Error(), err
	status := httpStatus(err)
	switch {
	case isFault(err):
		class, text = verdictOn(err).class, describeFault(err)
	case status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable:
		class = backoff.Throttled
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		class = backoff.Blocked
	case status >= 400 && status < 500 && status != http.StatusRequestTimeout, isCertificateError(err):
		class = backoff.Permanent
	}
	if _, expired := faultAs[*types.NotAuthenticated](err); expired || status == http.StatusUnauthorized {
		cause = errors.Join(err, errNoSession)
	}
	return backoff.Mark(volumes.NewError(nil, op+": "+text, cause), class)
}

// httpStatus returns the status that refused a request, or zero. govmomi keeps
// the response private, so the text is the only way to it.
func httpStatus(err error) int {
	wrapper, ok := errors.AsType[*url.Error](err)
	if !ok || wrapper.Err == nil {
		return 0
	}
	code, _, _ := strings.Cut(wrapper.Err.Error(), " ")
	if status, err := strconv.Atoi(code); err == nil && len(code) == 3 {
		return status
	}
	return 0
}

// statusError is a refused GET in the form that httpStatus reads.
func statusError(path, status string) error {
	return &url.Error{Op: http.MethodGet, URL: path, Err: errors.New(status)}
}

func isCertificateError(err error) bool {
	_, unverified := errors.AsType[*tls.CertificateVerificationError](err)
	return unverified || soap.IsCertificateUntrusted(err) || strings.Contains(err.Error(), "thumbprint does not match")
}

// faultError is a fault from a task or a property, as govmomi would return it.
func faultError(f *types.LocalizedMethodFault) error {
	if f == nil {
		f = &types.LocalizedMethodFault{LocalizedMessage: "no reason given"}
	}
	return task.Error{LocalizedMethodFault: f}
}

// isFault reports whether the server itself answered with err.
func isFault(err error) bool {
	var carrier interface{ Fault() types.BaseMethodFault }
	return errors.As(err, &carrier)
}

// faultAs finds a fault among err's and their causes. T is a concrete type or
// one of the Base interfaces, which is the only way to match subtypes.
func faultAs[T any](err error) (found T, ok bool) {
	if err == nil {
		return found, false
	}
	fault.In(err, func(f types.BaseMethodFault, _ string, _ []types.LocalizableMessage) bool {
		if !ok {
			found, ok = f.(T)
		}
		return ok
	})
	return found, ok
}

func hasFault[T any](err error) bool {
	_, ok := faultAs[T](err)
	return ok
}

func isMissing(err error, object ref) bool {
	missing, ok := faultAs[*types.ManagedObjectNotFound](err)
	return ok && missing.Obj == object
}

// describeFault names the fault and its causes. A type that govmomi lacks has
// only its message.
func describeFault(err error) string {
	var parts []string
	fault.In(err, func(f types.BaseMethodFault, message string, _ []types.LocalizableMessage) bool {
		part := reflect.Indirect(reflect.ValueOf(f)).Type().Name()
		if denied, ok := f.(*types.NoPermission); ok && denied.PrivilegeId != "" {
			part += " (needs " + denied.PrivilegeId + ")"
		}
		if message == "" && len(parts) == 0 && soap.IsSoapFault(err) {
			message = soap.ToSoapFault(err).String
		}
		if message != "" {
			part += ": " + message
		}
		parts = append(parts, part)
		return false
	})
	if len(parts) == 0 {
		return err.Error()
	}
	return strings.Join(parts, ": ")
}

// verdict is what a fault means.
type verdict struct {
	class backoff.Class
	// kind is the sentinel, if the fault is of an attach.
	kind error
	// ofDisk means that one disk of a task may be all that is wrong.
	ofDisk bool
}

// verdictOn judges the outermost fault that says more than "it failed".
func verdictOn(err error) verdict {
	result, known := verdict{class: backoff.Transient}, false
	if err == nil {
		return result
	}
	fault.In(err, func(f types.BaseMethodFault, _ string, _ []types.LocalizableMessage) bool {
		if !known {
			var v verdict
			if v, known = judge(f); v.class != "" {
				result = v
			}
		}
		return known
	})
	return result
}

// judge reports false if the fault's cause may say more. A subtype's case comes
// before its base's.
func judge(f types.BaseMethodFault) (verdict, bool) {
	switch f.(type) {
	case types.BaseNoPermission, types.BaseInvalidLogin, *types.PasswordExpired, *types.NotAuthenticated:
		return verdict{class: backoff.Blocked}, true
	case *types.CannotAccessFile, *types.NoDiskSpace:
		return verdict{class: backoff.Blocked, ofDisk: true}, true
	case *types.TooManyDevices, *types.MissingController:
		return verdict{backoff.Blocked, volumes.ErrNodeFull, true}, true

	case *types.FileNotFound, *types.NotFound, *cnstypes.CnsVolumeNotFoundFault:
		return verdict{backoff.Permanent, volumes.ErrVolumeNotFound, true}, true
	case *types.FileLocked, types.BaseResourceInUse:
		return verdict{backoff.Conflict, volumes.ErrAttachedElsewhere, true}, true

	case types.BaseHostCommunication, *types.Timedout:
		return verdict{class: backoff.Transient, kind: volumes.ErrUnconfirmed}, true
	case types.BaseInvalidHostState, *types.DatabaseError, *types.RequestCanceled, *types.ManagedObjectNotFound:
		return verdict{class: backoff.Transient}, true
	case types.BaseInaccessibleDatastore:
		return verdict{class: backoff.Transient, ofDisk: true}, true

	case *types.ConcurrentAccess, types.BaseTaskInProgress, types.BaseInvalidState, *types.MethodDisabled:
		return verdict{class: backoff.Conflict}, true
	case *types.GenericVmConfigFault: // Most often a lock.
		return verdict{class: backoff.Conflict, ofDisk: true}, false

	case types.BaseInvalidDatastore: // Includes a path that is not valid.
		return verdict{backoff.Permanent, volumes.ErrVolumeNotFound, true}, true
	case types.BaseInvalidDeviceSpec:
		return verdict{backoff.Permanent, volumes.ErrIncompatible, true}, true
	case types.BaseInvalidArgument, *cnstypes.CnsNotRegisteredFault, types.BaseVmConfigFault:
		return verdict{class: backoff.Permanent, ofDisk: true}, true
	case *types.InvalidProperty, types.BaseNotSupported, *types.NotImplemented, types.BaseInvalidRequest:
		return verdict{class: backoff.Permanent}, true
	case types.BaseFileFault:
		return verdict{class: backoff.Transient, ofDisk: true}, false
	}
	return verdict{}, false
}

// attachError and detachError give the classified failure of one volume's write
// its sentinel.
func attachError(err error) error {
	kind := verdictOn(err).kind
	switch {
	case errors.Is(kind, volumes.ErrAttachedElsewhere):
		return backoff.Mark(&volumes.HeldError{Cause: err}, backoff.Conflict)
	case kind != nil:
		return backoff.Mark(volumes.NewError(kind, err.Error(), err), backoff.ClassOf(err))
	}
	return err
}

func detachError(err error) error {
	switch {
	case hasFault[types.BaseInvalidDeviceSpec](err) && !hasFault[*types.DeviceHotPlugNotSupported](err):
		busy := volumes.NewError(nil, "a VM snapshot may hold the disk: "+err.Error(), err)
		return backoff.After(backoff.Mark(busy, backoff.Conflict), slowRetry)
	case errors.Is(verdictOn(err).kind, volumes.ErrUnconfirmed):
		return attachError(err)
	}
	return err
}

func problem(class backoff.Class, format string, args ...any) error {
	return backoff.Mark(volumes.NewError(nil, fmt.Sprintf(format, args...), nil), class)
}

// acquire takes a lock that may be held across calls.
func acquire(ctx context.Context, lock chan struct{}) (release func(), err error) {
	select {
	case lock <- struct{}{}:
		return func() { <-lock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
