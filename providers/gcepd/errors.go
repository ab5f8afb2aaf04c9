package gcepd

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"cloud.google.com/go/auth"
	"cloud.google.com/go/compute/apiv1/computepb"
	"golang.org/x/oauth2"
	"google.golang.org/api/googleapi"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// busyPause is how long a VM whose queue is full of others' work is left alone.
	busyPause = 3 * time.Second
	// stockoutPause is how long a zone that is out of capacity is left alone.
	stockoutPause = time.Minute
	// operationThrottlePause follows a throttle reported inside an operation,
	// which the limiter does not see.
	operationThrottlePause = 5 * time.Second
)

// condition is a refusal that the driver acts on, beyond its class.
type condition int

const (
	noCondition condition = iota
	queueFull
	diskInUse
	noSuchDevice
	noSuchResource
	filterQuotaSpent
)

// refusal is an error of the API, with its class and sentinel inside.
type refusal struct {
	error
	condition condition
	// message is the cloud's own, uncut.
	message string
	// scope is the limiter's scope for a throttle.
	scope string
}

func (r *refusal) Unwrap() error { return r.error }

// refusalOf returns the refusal in err's chain, or an empty one.
func refusalOf(err error) *refusal {
	if r, ok := errors.AsType[*refusal](err); ok {
		return r
	}
	return &refusal{}
}

// classify gives an SDK error its sentinel, class and scope. The gate takes what
// it leaves alone, such as a broken connection, as Transient.
func (c call) classify(err error) error {
	if api, ok := errors.AsType[*googleapi.Error](err); ok {
		return c.classifyAPI(api, err)
	}
	if status, ok := tokenStatus(err); ok {
		class := backoff.Blocked
		if status >= http.StatusInternalServerError || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout {
			class = backoff.Transient
		}
		// The token service's reply may quote the credential, so it is left out.
		return backoff.Mark(volumes.NewError(nil, fmt.Sprintf("could not get an access token (HTTP %d)", status), err), class)
	}
	return err
}

// tokenStatus returns the status with which a token service refused credentials.
func tokenStatus(err error) (int, bool) {
	if e, ok := errors.AsType[*auth.Error](err); ok && e.Response != nil {
		return e.Response.StatusCode, true
	}
	if e, ok := errors.AsType[*oauth2.RetrieveError](err); ok && e.Response != nil {
		return e.Response.StatusCode, true
	}
	return 0, false
}

// operationError returns why a done operation failed, or nil. The SDK does not
// look, so the failure is restated as the SDK's error for a refused request.
func (c call) operationError(op *computepb.Operation) error {
	status := int(op.GetHttpErrorStatusCode())
	if op.GetError() == nil && status < http.StatusBadRequest {
		return nil
	}
	api := &googleapi.Error{Code: status, Message: op.GetHttpErrorMessage()}
	for _, item := range op.GetError().GetErrors() {
		api.Errors = append(api.Errors, googleapi.ErrorItem{Reason: item.GetCode(), Message: item.GetMessage()})
		for _, detail := range item.GetErrorDetails() {
			if info := detail.GetErrorInfo(); info != nil {
				api.Details = append(api.Details, map[string]any{"reason": info.GetReason()})
			}
		}
	}
	if len(api.Errors) > 0 {
		api.Message = api.Errors[0].Message
	}
	return c.classifyAPI(api, api)
}

func (c call) classifyAPI(api *googleapi.Error, cause error) error {
	code, message := reasonOf(api)
	r := &refusal{message: message}
	text := cmp.Or(code, "HTTP "+strconv.Itoa(api.Code)) + ": " + cmp.Or(message, http.StatusText(api.Code))
	wait, hasWait := retryAfter(api.Header)
	var kind error
	class := backoff.Permanent

	// HTTP spells a reason as rateLimitExceeded, an operation as RATE_LIMIT_EXCEEDED.
	switch reason := strings.ToLower(strings.ReplaceAll(code, "_", "")); {
	case strings.Contains(message, "Too many pending operations"):
		// Only the text tells a VM's full queue from a project's quota.
		class, r.condition, text = backoff.Conflict, queueFull, "node is busy: "+message
	case reason == "resourceoperationrateexceeded":
		class, r.scope = backoff.Throttled, resourceScope(c.Node).Name
	case reason == "ratelimitexceeded", reason == "userratelimitexceeded", reason == "concurrentoperationsquotaexceeded",
		api.Code == http.StatusTooManyRequests && !strings.HasSuffix(reason, "quotaexceeded"),
		reason == "" && strings.Contains(detailsOf(api), "RATE_LIMIT_EXCEEDED"):
		class = backoff.Throttled
		r.scope, r.condition = c.throttledScope(code+" "+detailsOf(api), message, len(api.Details) > 0)
	case reason == "resourceinusebyanotherresource":
		class, r.condition = backoff.Conflict, diskInUse
	case reason == "resourcenotready", api.Code == http.StatusConflict, api.Code == http.StatusPreconditionFailed:
		class = backoff.Conflict
	case reason == "notfound", reason == "resourcenotfound":
		r.condition = noSuchResource
		if collectionOf(message) == "disks" {
			kind = volumes.ErrVolumeNotFound
		}
	case strings.Contains(message, "No attached disk found"):
		// Its code, INVALID_USAGE, is also that of mistakes that are permanent.
		class, r.condition = backoff.Conflict, noSuchDevice
	case reason == "limitexceeded":
		class = backoff.Blocked
		if limit := firstQuoted(message); limit == "" || strings.Contains(limit, "disk") {
			kind = volumes.ErrNodeFull
		}
	case reason == "quotaexceeded", reason == "regionquotaexceeded":
		class = backoff.Blocked
	case strings.HasPrefix(reason, "zoneresourcepoolexhausted"):
		class, wait, hasWait = backoff.Transient, max(wait, stockoutPause), true
	case reason == "unsupportedoperation":
		kind = volumes.ErrIncompatible
	case reason == "invalidusage", reason == "invalidresourceusage", reason == "operationcanceledbyuser":
	case api.Code == http.StatusUnauthorized, api.Code == http.StatusForbidden:
		class = backoff.Blocked
	case reason == "internalerror", reason == "backenderror",
		api.Code < http.StatusBadRequest, api.Code >= http.StatusInternalServerError, api.Code == http.StatusRequestTimeout,
		api.Code == statusClientClosed:
		class = backoff.Transient
	}

	r.error = backoff.Mark(volumes.NewError(kind, text, cause), class)
	if r.scope != "" {
		r.error = backoff.InScope(r.error, r.scope)
	}
	if hasWait {
		r.error = backoff.After(r.error, wait)
	}
	return r
}

// statusClientClosed is Google's status for a request cancelled on its way.
const statusClientClosed = 499

// throttledScope tells apart the quotas that share the reason rateLimitExceeded.
func (c call) throttledScope(details, message string, detailed bool) (string, condition) {
	switch {
	case strings.Contains(details, "CONCURRENT_OPERATIONS_QUOTA_EXCEEDED"):
		return c.scope(operationsQuota).Name, noCondition
	case strings.Contains(details, "/filtered_list_cost_overhead"):
		return c.perMinute(filterQuota).Name, filterQuotaSpent
	case strings.Contains(details, "/requests_per_region"):
		return c.perMinute(overallQuota).Name, noCondition
	case detailed && strings.Contains(details, "RATE_LIMIT_EXCEEDED"), strings.Contains(message, "per minute"):
		return c.perMinute(c.group).Name, noCondition
	}
	return c.scope(c.group).Name, noCondition
}

// reasonOf reads the legacy errors array, which apierror's Reason does not.
func reasonOf(api *googleapi.Error) (reason, message string) {
	if len(api.Errors) == 0 {
		return "", api.Message
	}
	return api.Errors[0].Reason, cmp.Or(api.Errors[0].Message, api.Message)
}

// detailsOf returns the reasons and quota metrics in an error's details.
func detailsOf(api *googleapi.Error) string {
	var words []string
	for _, detail := range api.Details {
		info, _ := detail.(map[string]any)
		metadata, _ := info["metadata"].(map[string]any)
		for _, value := range []any{info["reason"], metadata["quota_metric"]} {
			if word, ok := value.(string); ok {
				words = append(words, word)
			}
		}
	}
	return strings.Join(words, " ")
}

func retryAfter(header http.Header) (time.Duration, bool) {
	value := header.Get("Retry-After")
	if seconds, err := strconv.ParseUint(value, 10, 31); err == nil {
		return time.Duration(seconds) * time.Second, true
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return 0, false
	}
	return time.Until(at), true
}

// isAbsent reports whether a get's error shows that the resource itself does not
// exist. A 404 may be about its project instead, or come from a proxy.
func isAbsent(err error, collection string) bool {
	api, ok := errors.AsType[*googleapi.Error](err)
	if !ok || api.Code != http.StatusNotFound {
		return false
	}
	reason, message := reasonOf(api)
	named := collectionOf(message)
	return named == collection || named == "" && reason == "notFound"
}

// collectionOf returns the kind of the first resource that a message names, such
// as "instances", or "" if it names none.
func collectionOf(message string) string {
	for word := range strings.FieldsFuncSeq(message, isQuoteOrSpace) {
		if parts := strings.Split(trimLink(word), "/"); parts[0] == "projects" && len(parts) > 1 {
			return parts[len(parts)-2]
		}
	}
	return ""
}

// nodesIn returns the instances that a message names.
func nodesIn(message string) (nodes []nodeRef) {
	for word := range strings.FieldsFuncSeq(message, isQuoteOrSpace) {
		if node, ok := parseNode(word); ok && !slices.Contains(nodes, node) {
			nodes = append(nodes, node)
		}
	}
	return nodes
}

func isQuoteOrSpace(r rune) bool { return r == '\'' || r == '"' || r == ' ' }

func firstQuoted(message string) string {
	_, rest, _ := strings.Cut(message, "'")
	quoted, _, _ := strings.Cut(rest, "'")
	return quoted
}

// conflict is an error that the client retries shortly.
func conflict(message string, cause error) error {
	return backoff.Mark(volumes.NewError(nil, message, cause), backoff.Conflict)
}

// unconfirmed is the error of a write that may yet take effect. It keeps the
// cause's class.
func unconfirmed(cause error) error {
	err := volumes.NewError(volumes.ErrUnconfirmed, cause.Error(), cause)
	return backoff.Mark(err, backoff.ClassOf(cause))
}
