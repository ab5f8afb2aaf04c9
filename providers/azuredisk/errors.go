package azuredisk

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// reason is what an error from Azure means for the driver's next step.
type reason int

const (
	// final leaves nothing to try within this attempt.
	final reason = iota
	// busy is other work on the VM or in its scale set.
	busy
	// raced is a write planned from a read that is no longer true.
	raced
	unfinishedDetach
	heldElsewhere
	full
	// leaving is a write to a VM that is deleted or being deleted.
	leaving
	// notFound is about the VM or about a disk; only a read tells which.
	notFound
	actionRefused
	// rejected may be the fault of one disk in a batch.
	rejected
)

type errorBody struct {
	Code    string      `json:"code"`
	Message string      `json:"message"`
	Target  string      `json:"target"`
	Details []errorBody `json:"details"`
}

// azureError is an error reply, or a failed operation. It matches no sentinel:
// those are given only for what a read has confirmed.
type azureError struct {
	error
	errorBody
	status int
	reason reason
	// scope is the bucket that a throttle blames.
	scope string
}

func (e *azureError) Unwrap() error { return e.error }

func asAzure(err error) *azureError {
	if found, ok := errors.AsType[*azureError](err); ok {
		return found
	}
	return &azureError{}
}

// classify gives a class to Azure's and the credential's errors. The gate takes
// any other, such as a broken connection, as Transient.
func classify(r request, err error) error {
	if denied, ok := errors.AsType[*credentialError](err); ok {
		class := backoff.Blocked
		if _, unreachable := errors.AsType[net.Error](denied); unreachable || errors.Is(denied, context.Canceled) {
			class = backoff.Transient
		}
		// The later lines quote the identity service's reply.
		summary, _, _ := strings.Cut(denied.Error(), "\n")
		return backoff.Mark(volumes.NewError(nil, "getting a token: "+summary, err), class)
	}
	response, ok := errors.AsType[*azcore.ResponseError](err)
	if !ok {
		return err
	}
	e := &azureError{status: response.StatusCode}
	var header http.Header
	if raw := response.RawResponse; raw != nil {
		header, e.errorBody = raw.Header, readErrorBody(raw)
	}
	e.Code = cmp.Or(response.ErrorCode, e.Code)
	var class backoff.Class
	class, e.reason = e.judge()
	e.error = backoff.Mark(volumes.NewError(nil, e.text(r.op, class), err), class)
	if class == backoff.Throttled {
		e.scope = throttledScope(r, e.errorBody, header)
		e.error = backoff.InScope(e.error, e.scope)
	}
	if wait, ok := retryAfter(header); ok {
		e.error = backoff.After(e.error, wait)
	}
	return e
}

func readErrorBody(response *http.Response) errorBody {
	var body struct {
		errorBody
		Error errorBody `json:"error"`
	}
	if payload, err := runtime.Payload(response); err == nil {
		_ = json.Unmarshal(payload, &body) // A proxy's page has no body worth reading.
	}
	if body.Error.Code != "" || body.Error.Message != "" {
		return body.Error
	}
	return body.errorBody
}

// text leaves out a throttle's message, whose counts and times change.
func (e *azureError) text(op string, class backoff.Class) string {
	switch {
	case class == backoff.Throttled:
		return op + ": too many requests"
	case e.Code == "" && e.status == http.StatusOK:
		return op + ": the operation was canceled"
	case e.Message == "":
		return op + ": " + cmp.Or(e.Code, "HTTP "+strconv.Itoa(e.status))
	default:
		return op + ": " + cmp.Or(e.Code, "HTTP "+strconv.Itoa(e.status)) + ": " + e.Message
	}
}

// rules are tried in order. Azure gives unrelated faults the same code, so some
// need a fragment of the lower-cased message. An empty code or fragment is any.
var rules = []struct {
	code, fragment string
	class          backoff.Class
	reason         reason
}{
	{"", "attach detach data disks api", backoff.Permanent, actionRefused},
	{"AuthorizationFailed", "attachdetachdatadisks/action", backoff.Blocked, actionRefused},
	{"LinkedAuthorizationFailed", "", backoff.Blocked, rejected},
	{"AuthorizationFailed", "", backoff.Blocked, final},
	{"RequestDisallowedByPolicy", "", backoff.Blocked, final},
	{"InvalidAuthenticationToken", "", backoff.Blocked, final},
	{"ExpiredAuthenticationToken", "", backoff.Blocked, final},
	{"ScopeLocked", "", backoff.Blocked, final},
	{"SubscriptionNotFound", "", backoff.Blocked, final},

	{"Conflict", "", backoff.Conflict, busy},
	{"RetryableErrorDueToAnotherOperation", "", backoff.Conflict, busy},
	{"OperationNotAllowed", "another operation is in progress", backoff.Conflict, busy},
	{"OperationNotAllowed", "changing power state", backoff.Conflict, raced},
	{"PreconditionFailed", "", backoff.Conflict, raced},
	{"OperationPreempted", "", backoff.Conflict, raced},
	{"InvalidParameter", "at lun", backoff.Conflict, raced},
	{"InvalidParameter", "same lun", backoff.Conflict, raced},
	{"ResourceUpdateBlockedOnPlatformUpdate", "", backoff.Conflict, final},
	{"DataDisksForceDetached", "", backoff.Conflict, final},
	{"AttachDiskWhileBeingDetached", "", backoff.Conflict, unfinishedDetach},
	{"ConflictingUserInput", "already owned by", backoff.Conflict, heldElsewhere},
	{"ConflictingUserInput", "already attached to", backoff.Conflict, heldElsewhere},
	{"OperationNotAllowed", "maximum number of data disks", backoff.Blocked, full},

	{"InvalidParameter", "not an active virtual machine scale set vm", backoff.Conflict, leaving},
	{"OperationNotAllowed", "marked for deletion", backoff.Conflict, leaving},
	{"ResourceNotFound", "", backoff.Conflict, notFound},
	{"ResourceGroupNotFound", "", backoff.Conflict, notFound},
	{"ParentResourceNotFound", "", backoff.Conflict, notFound},
	{"VMNotFound", "", backoff.Conflict, notFound},
	{"NotFound", "", backoff.Conflict, notFound},

	{"InternalOperationError", "", backoff.Transient, final},
	{"InternalExecutionError", "", backoff.Transient, final},
	{"RetryableError", "", backoff.Transient, final},
	{"DiskPreparationError", "", backoff.Transient, final},
	{"DiskProcessingError", "", backoff.Transient, final},
	{"DiskServiceInternalError", "", backoff.Transient, final},
	{"AttachDisksToVMFailed", "", backoff.Transient, final},

	{"InvalidParameter", "", backoff.Permanent, rejected},
	{"BadRequest", "", backoff.Permanent, rejected},
	{"OperationNotAllowed", "", backoff.Permanent, rejected},
	{"ConflictingUserInput", "", backoff.Permanent, rejected},
}

func (e *azureError) judge() (backoff.Class, reason) {
	switch {
	case e.status == http.StatusTooManyRequests && e.Code != "RetryableErrorDueToAnotherOperation":
		return backoff.Throttled, final
	case e.status == http.StatusRequestTimeout, e.status >= http.StatusInternalServerError:
		return backoff.Transient, final // Whatever the code says, a write may have landed.
	case strings.EqualFold(e.Target, "$skiptoken"):
		return backoff.Transient, final // The next attempt restarts the list.
	}
	message := strings.ToLower(e.Message)
	for _, rule := range rules {
		if (rule.code == "" || strings.EqualFold(rule.code, e.Code)) && strings.Contains(message, rule.fragment) {
			return rule.class, rule.reason
		}
	}
	switch e.status {
	case http.StatusOK:
		if e.Code == "" {
			return backoff.Conflict, raced
		}
		return backoff.Transient, final
	case http.StatusUnauthorized, http.StatusForbidden:
		return backoff.Blocked, final
	case http.StatusConflict, http.StatusPreconditionFailed:
		return backoff.Conflict, raced
	case http.StatusBadRequest:
		return backoff.Permanent, rejected
	default:
		return backoff.Permanent, final
	}
}

// absent reports whether a read's error is Azure's word that there is no such
// resource. A bare 404 is not: it may come from a proxy or a wrong endpoint.
func absent(err error) bool {
	e := asAzure(err)
	return e.reason == notFound || e.reason == leaving && e.Code == "InvalidParameter"
}

// limit returns the number that a "maximum number of data disks" message ends with.
func (e *azureError) limit() (int, bool) {
	text := strings.TrimRight(e.Message, ". ")
	limit, err := strconv.Atoi(text[strings.LastIndexByte(text, ' ')+1:])
	return limit, err == nil && limit >= 0
}

// blames reports whether the error names the disk.
func (b errorBody) blames(volume volumes.VolumeKey) bool {
	words := strings.FieldsFunc(strings.ToLower(b.Target+" "+b.Message), func(r rune) bool { return strings.ContainsRune(` '",`, r) })
	return slices.ContainsFunc(words, func(word string) bool { return strings.TrimRight(word, ".") == string(volume) }) ||
		slices.ContainsFunc(b.Details, func(detail errorBody) bool { return detail.blames(volume) })
}

func conflict(text string) error  { return backoff.Mark(errors.New(text), backoff.Conflict) }
func transient(text string) error { return backoff.Mark(errors.New(text), backoff.Transient) }
