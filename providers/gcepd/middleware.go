package gcepd

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"regexp"
	"strings"
	"time"

	"google.golang.org/api/googleapi"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

const (
	// maxErrorBytes is how much of a refusal is read to classify it. Compute's are under 2 KB.
	maxErrorBytes = 64 << 10
	// maxRetryAfter is the gate's cap too, so that one wrong header cannot stop the driver for good.
	maxRetryAfter = 10 * time.Minute
)

// Middleware wraps an HTTP client's transport, so that a program's other Compute calls, such as
// those that create, resize and poll disks, share the limiter that it gives to [volumes.Options].
// It serves both Compute SDKs and every API version, and is safe on the client that [New] is
// given. A nil next means [http.DefaultTransport].
//
// A call counts against the reads, writes or waits of its project and region, and its throttle
// slows everyone who draws on that quota. While reads are being used up too fast to last the
// minute, each is delayed by up to 2 s. The caller gets Compute's own reply. The one new error
// has the class [backoff.Throttled], and comes at once if a cool-down would outlast the deadline.
func Middleware(limiter *backoff.Limiter, next http.RoundTripper) http.RoundTripper {
	if next == nil {
		next = http.DefaultTransport
	}
	return &middleware{limiter, next}
}

type middleware struct {
	limiter *backoff.Limiter
	next    http.RoundTripper
}

// RoundTrip implements [http.RoundTripper].
func (m *middleware) RoundTrip(request *http.Request) (reply *http.Response, err error) {
	call, isCompute := callFor(request)
	if !isCompute || volumes.Gated(request.Context()) {
		return m.next.RoundTrip(request)
	}
	sent := false
	refusal := m.admit(request.Context(), call, func(context.Context) error {
		sent = true
		reply, err = m.next.RoundTrip(request) //nolint:bodyclose // The reply is the caller's.
		return call.outcomeOf(reply, err)
	})
	if sent {
		return reply, err
	}
	if request.Body != nil {
		_ = request.Body.Close()
	}
	return nil, refusal
}

func (m *middleware) admit(ctx context.Context, c call, send func(context.Context) error) error {
	if m.limiter == nil {
		return errors.New("gcepd: Middleware needs the limiter that volumes.Options has, and was given nil")
	}
	// The limiter lets a window's calls go as they come, so a tight loop of polls would spend
	// the minute's reads in seconds, and no attach could be confirmed until the next.
	// They are delayed once what is left would not last at half the even pace.
	spacing := spreadReads(m.limiter.Headroom(c.perMinute(readQuota)))
	if scarce := spacing > 2*evenSpacing; scarce && c.group == readQuota {
		if deadline, ok := ctx.Deadline(); ok {
			spacing = min(spacing, time.Until(deadline)/2)
		}
		if err := backoff.Sleep(ctx, spacing); err != nil {
			return err
		}
	}
	// With no Since, it would pass every call of the driver's that is waiting.
	return m.limiter.Do(ctx, backoff.Request{Scopes: c.Scopes, Since: time.Now()}, send)
}

const (
	// reservedShare of the read quota is left for the driver.
	reservedShare = 1.0 / 8
	// maxSpacing bounds the delay of one read. It is well under the time that an operation takes.
	maxSpacing = 2 * time.Second
)

// spreadReads returns the time between reads that spreads the limiter's headroom over the rest
// of the minute, since running out would stall every write until the next.
func spreadReads(headroom float64) time.Duration {
	quotaLeft := headroom - reservedShare
	if quotaLeft <= 0 {
		return maxSpacing
	}
	minuteLeft := time.Until(time.Now().Truncate(time.Minute).Add(time.Minute)).Minutes()
	return min(time.Duration(float64(evenSpacing)*minuteLeft/quotaLeft), maxSpacing)
}

// outcomeOf returns what the limiter is to learn from a request, to which Transient says
// nothing. GCE throttles with a 403, so only the body tells. It is left whole for the caller.
func (c call) outcomeOf(reply *http.Response, err error) error {
	if err != nil {
		return backoff.Mark(err, backoff.Transient)
	}
	if reply.StatusCode < http.StatusBadRequest || reply.Body == nil {
		return nil
	}
	// This reader sets no limit. It repeats its last error, so a body that broke off still does.
	rest := http.MaxBytesReader(nil, reply.Body, math.MaxInt64)
	head, _ := io.ReadAll(io.LimitReader(rest, maxErrorBytes))
	reply.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(head), rest), rest}

	outcome := c.classify(googleapi.CheckResponseWithBody(reply, head))
	if wait, _ := backoff.RetryAfter(outcome); wait > maxRetryAfter {
		return backoff.After(outcome, maxRetryAfter)
	}
	return outcome
}

// computePath has the project, the kind and name of a zone or region if the call is inside
// one, and the rest, which is a collection and perhaps a name and a verb.
var computePath = regexp.MustCompile(`/compute/\w+/projects/([^/]+)(?:/(zones|regions)/([^/]+)/|/global/|/|$)(.*)`)

// callFor returns the quotas that any Compute call draws on. A call of a kind that the driver
// makes gets the driver's own Op and scopes.
func callFor(request *http.Request) (c call, isCompute bool) {
	parts := computePath.FindStringSubmatch(request.URL.Path)
	if parts == nil {
		return call{}, false
	}
	project, locationKind, location := parts[1], parts[2], parts[3]
	collection, rest, _ := strings.Cut(parts[4], "/")
	name, verb, _ := strings.Cut(rest, "/")

	region, service := "global", collection
	switch locationKind {
	case "zones":
		region = regionOf(location)
		if collection == "operations" {
			service = "zoneOperations"
		}
	case "regions":
		region = location
		if collection == "disks" {
			service = "regionDisks"
		}
	}
	switch {
	case collection == "aggregated":
		service, verb = name, "aggregatedList"
	case verb != "":
	case request.Method != http.MethodGet:
		verb = strings.ToLower(request.Method)
	case name == "":
		verb = "list"
	default:
		verb = "get"
	}

	op := service + "." + verb
	postedRead := verb == "testIamPermissions" || strings.HasPrefix(verb, "list")
	switch {
	case verb == "wait":
		return newCall(op, waitQuota, project, region), true
	case request.Method == http.MethodGet, postedRead:
		return newCall(op, readQuota, project, region).filtered(request.URL.Query().Get("filter")), true
	}
	c = newCall(op, writeQuota, project, region)
	c.Node = volumes.NodeKey(strings.Join([]string{"projects", project, locationKind, location, collection, name}, "/"))
	return c.withScopes(c.operationsScope(), resourceScope(c.Node)), true
}
