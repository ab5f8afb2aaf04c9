package ebs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// The codes that the driver acts on.
const (
	codeInstanceNotFound  = "InvalidInstanceID.NotFound"
	codeInstanceMalformed = "InvalidInstanceID.Malformed"
	codeVolumeNotFound    = "InvalidVolume.NotFound"
	codeNoAttachment      = "InvalidAttachment.NotFound"
	codeVolumeInUse       = "VolumeInUse"
	codeIncorrectState    = "IncorrectState"
	codeInstanceState     = "IncorrectInstanceState"
	codeInvalidValue      = "InvalidParameterValue"
	codeBadPageToken      = "InvalidPaginationToken"
)

// meanings gives a code a sentinel, or a class where it has none. Codes that are
// not here are judged by their HTTP status.
var meanings = map[string]struct {
	kind  error
	class backoff.Class
}{
	codeInstanceNotFound:            {kind: volumes.ErrNodeNotFound},
	codeVolumeNotFound:              {kind: volumes.ErrVolumeNotFound},
	codeInstanceMalformed:           {kind: volumes.ErrInvalidID},
	"InvalidVolumeID.Malformed":     {kind: volumes.ErrInvalidID},
	"AttachmentLimitExceeded":       {kind: volumes.ErrNodeFull},
	"InvalidVolume.ZoneMismatch":    {kind: volumes.ErrIncompatible},
	"EncryptedVolumesNotSupported":  {kind: volumes.ErrIncompatible},
	"UnsupportedOperation":          {kind: volumes.ErrUnsupported},
	"UnsupportedOperationException": {kind: volumes.ErrUnsupported},

	codeVolumeInUse:    {class: backoff.Conflict},
	codeIncorrectState: {class: backoff.Conflict},
	codeInstanceState:  {class: backoff.Conflict},
	codeNoAttachment:   {class: backoff.Conflict},

	codeBadPageToken:          {class: backoff.Transient},
	"InternalError":           {class: backoff.Transient},
	"InternalFailure":         {class: backoff.Transient},
	"Unavailable":             {class: backoff.Transient},
	"ServiceUnavailable":      {class: backoff.Transient},
	"RequestTimeout":          {class: backoff.Transient},
	"RequestTimeoutException": {class: backoff.Transient},

	"CustomerKeyHasBeenRevoked": {class: backoff.Blocked},
	"OperationNotPermitted":     {class: backoff.Permanent},
}

// authCodes are class Blocked. Their messages are left out of the error's text:
// they change with each request, and some quote the signed request.
var authCodes = map[string]bool{
	"AuthFailure": true, "UnauthorizedOperation": true, "InvalidClientTokenId": true, "Blocked": true,
	"OptInRequired": true, "PendingVerification": true, "RequestExpired": true, "ExpiredToken": true,
	"SignatureDoesNotMatch": true, "IncompleteSignature": true, "MissingAuthenticationToken": true,
	"AccessDenied": true, "InvalidIdentityToken": true, "ExpiredTokenException": true,
}

// classify turns the SDK's error into one with a sentinel, a class and a stable
// text. A network error is left without a class, for the gate to give it one.
func classify(a action, err error) error {
	if err == nil {
		return nil
	}
	code, message := apiError(err)
	status, header := httpResponse(err)
	_, throttled := retry.DefaultThrottleErrorCodes[code]
	meaning, known := meanings[code]
	kind, class, text := meaning.kind, meaning.class, code+": "+message
	if code == "" {
		text = fmt.Sprintf("%s: HTTP %d with an unreadable body", a, status)
	}
	switch {
	case throttled, status == http.StatusTooManyRequests:
		class = backoff.Throttled
	case isRootVolumeRefusal(err):
		kind, class = volumes.ErrUnsupported, ""
	case known:
	case authCodes[code], status == http.StatusUnauthorized, status == http.StatusForbidden:
		class, text = backoff.Blocked, strings.TrimSpace(fmt.Sprintf("ec2:%s was not authorized: HTTP %d %s", a, status, code))
	case code != "" && status >= 400 && status < 500 && status != http.StatusRequestTimeout:
		class = backoff.Permanent
	case status != 0:
		class = backoff.Transient
	default:
		text = string(a) + ": " + innermost(err).Error()
		if failedBeforeSending(err) {
			class = backoff.Blocked
		}
	}
	err = backoff.Mark(volumes.NewError(kind, text, err), class)
	if millis, parseErr := strconv.ParseUint(header.Get("X-Amz-Retry-After"), 10, 32); parseErr == nil && millis > 0 {
		const longest = 10 * time.Minute
		err = backoff.After(err, min(time.Duration(millis)*time.Millisecond, longest))
	}
	return err
}

// apiError returns EC2's code and message, or nothing if err has none.
func apiError(err error) (code, message string) {
	api, ok := errors.AsType[smithy.APIError](err)
	if !ok || api.ErrorCode() == "UnknownError" { // The SDK's word for a body with no code.
		return "", ""
	}
	return api.ErrorCode(), api.ErrorMessage()
}

func codeOf(err error) string {
	code, _ := apiError(err)
	return code
}

// httpResponse returns a zero status if no response arrived.
func httpResponse(err error) (int, http.Header) {
	if e, ok := errors.AsType[*smithyhttp.ResponseError](err); ok && e.Response != nil && e.Response.Response != nil {
		return e.Response.StatusCode, e.Response.Header
	}
	return 0, nil
}

// failedBeforeSending is true of missing credentials and of a bad endpoint.
func failedBeforeSending(err error) bool {
	_, responded := errors.AsType[*smithyhttp.ResponseError](err)
	_, sent := errors.AsType[*smithyhttp.RequestSendError](err)
	_, network := errors.AsType[net.Error](err)
	return !responded && !sent && !network && !errors.Is(err, context.Canceled)
}

// innermost drops the wrappers that add ports, URLs and request IDs.
func innermost(err error) error {
	for inner := errors.Unwrap(err); inner != nil; inner = errors.Unwrap(err) {
		err = inner
	}
	return err
}

func isServerFault(err error) bool {
	status, _ := httpResponse(err)
	return status >= 500 && backoff.ClassOf(err) == backoff.Transient
}

// isBadInstanceID is the error by which one ID fails a whole list. EC2 calls some
// well-formed IDs malformed, if it never issued them.
func isBadInstanceID(err error) bool {
	code := codeOf(err)
	return code == codeInstanceNotFound || code == codeInstanceMalformed
}

// The rest share their code with other errors, so only the message tells.

func says(err error, code, fragment string) bool {
	got, message := apiError(err)
	return got == code && strings.Contains(message, fragment)
}

func isDeviceClash(err error) bool { return says(err, codeInvalidValue, "already in use") }

func isRootVolumeRefusal(err error) bool { return says(err, codeIncorrectState, "root volume") }

// isNotAttached is a detach's refusal which says that the volume is not there.
func isNotAttached(err error) bool {
	code := codeOf(err)
	return code == codeNoAttachment || code == codeVolumeNotFound || isBadInstanceID(err) ||
		says(err, codeIncorrectState, "'available' state")
}

// problem is an error of the driver's own finding.
func problem(class backoff.Class, format string, args ...any) error {
	return backoff.Mark(volumes.NewError(nil, fmt.Sprintf(format, args...), nil), class)
}

// errNotIsolated stands in for another instance's NotFound, which must not pass
// for this one's.
var errNotIsolated = problem(backoff.Transient, "EC2 is failing filtered reads, and a missing instance failed the read by ID")
