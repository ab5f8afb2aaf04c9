package ebs_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/service/ec2"
	"github.com/aws/smithy-go"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/ebssim"
	"github.com/attachkit/attachkit/providers/ebs"
	"github.com/attachkit/attachkit/volumes"
	"github.com/attachkit/attachkit/volumes/volumestest"
)

func TestErrorCodesOfAnAttach(t *testing.T) {
	for _, test := range []struct {
		codes  string
		status int
		kind   error
		class  backoff.Class
	}{
		{"RequestLimitExceeded", 503, nil, backoff.Throttled},
		{"Throttling EC2ThrottledException", 400, nil, backoff.Throttled},
		{"InternalError InternalFailure SomethingNew", 500, volumes.ErrUnconfirmed, backoff.Transient},
		{"Unavailable ServiceUnavailable", 503, volumes.ErrUnconfirmed, backoff.Transient},
		{"RequestTimeout", 400, volumes.ErrUnconfirmed, backoff.Transient},
		{"VolumeInUse", 400, volumes.ErrAttachedElsewhere, backoff.Conflict},
		{"IncorrectState IncorrectInstanceState", 400, nil, backoff.Conflict},
		{"InvalidInstanceID.NotFound", 400, volumes.ErrNodeNotFound, backoff.Permanent},
		{"InvalidVolume.NotFound", 400, volumes.ErrVolumeNotFound, backoff.Permanent},
		{"AttachmentLimitExceeded", 400, volumes.ErrNodeFull, backoff.Blocked},
		{"InvalidVolume.ZoneMismatch EncryptedVolumesNotSupported", 400, volumes.ErrIncompatible, backoff.Permanent},
		{"UnsupportedOperation UnsupportedOperationException", 400, volumes.ErrUnsupported, backoff.Permanent},
		{"InvalidInstanceID.Malformed InvalidVolumeID.Malformed", 400, volumes.ErrInvalidID, backoff.Permanent},
		{"FilterLimitExceeded InvalidParameterCombination InvalidParameterValue MissingParameter OperationNotPermitted", 400, nil, backoff.Permanent},
		{"AuthFailure UnauthorizedOperation InvalidClientTokenId Blocked OptInRequired PendingVerification RequestExpired", 400, nil, backoff.Blocked},
		{"AuthFailure", 401, nil, backoff.Blocked},
		{"UnauthorizedOperation SomethingNew", 403, nil, backoff.Blocked},
		{"CustomerKeyHasBeenRevoked", 400, nil, backoff.Blocked},
	} {
		for code := range strings.FieldsSeq(test.codes) {
			t.Run(fmt.Sprint(code, "/", test.status), func(t *testing.T) {
				var refused volumes.VolumeID
				reject := func(op ebssim.Operation) *ebssim.Error {
					if op.Volume != string(refused) {
						return nil
					}
					return &ebssim.Error{Status: test.status, Code: code, Message: "details"}
				}
				simulate(t, ebssim.Options{Reject: reject}, func(r *rig) {
					node, other := r.node(), r.volume()
					refused = r.volume()
					report, _ := r.client.Attach(r.ctx, []volumes.AttachRequest{{Node: node, Volume: refused}, {Node: node, Volume: other}})
					r.wantTrue(report.Volume(node, other), node, other, volumes.Attached)
					err := report.Volume(node, refused).Err
					r.wantErr(err, test.kind, test.class)
					api, ok := errors.AsType[smithy.APIError](err)
					if test.class != backoff.Throttled && (!ok || api.ErrorCode() != code) {
						r.Errorf("%v does not wrap the SDK's error", err)
					}
					if text := fmt.Sprint(err); strings.Contains(text, "00000000-") || strings.Contains(text, "not authorized") && strings.Contains(text, "details") {
						r.Errorf("the text changes with each request: %s", text)
					}
				})
			})
		}
	}
}

// No refusal of a detach is a success while reads show the volume attached.
func TestErrorCodesOfADetach(t *testing.T) {
	for _, test := range []struct {
		refusal ebssim.Error
		kind    error
		class   backoff.Class
	}{
		{ebssim.Error{Code: "IncorrectState", Message: "Unable to detach root volume 'v' from instance 'i'"}, volumes.ErrUnsupported, backoff.Permanent},
		{ebssim.Error{Code: "IncorrectState", Message: "Volume 'v'is in the 'available' state."}, nil, backoff.Conflict},
		{ebssim.Error{Code: "IncorrectState", Message: "Something new"}, nil, backoff.Conflict},
		{ebssim.Error{Code: "InvalidAttachment.NotFound"}, nil, backoff.Conflict},
		{ebssim.Error{Code: "InvalidVolume.NotFound"}, nil, backoff.Conflict},
		{ebssim.Error{Code: "InvalidInstanceID.NotFound"}, nil, backoff.Conflict},
	} {
		reject := func(op ebssim.Operation) *ebssim.Error {
			if op.Action == ebssim.DetachVolume {
				return &test.refusal
			}
			return nil
		}
		simulate(t, ebssim.Options{Reject: reject}, func(r *rig) {
			node := r.node()
			volume := r.attached(node)
			err := r.detach(r.ctx, node, volume).Err
			r.wantErr(err, test.kind, test.class)
			if _, ok := errors.AsType[smithy.APIError](err); !ok || errors.Is(err, volumes.ErrNodeNotFound) || errors.Is(err, volumes.ErrVolumeNotFound) {
				r.Errorf("got %v", err)
			}
		})
	}
}

func TestDetachThatAnotherWriterFinishesFirst(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		volume := r.attached(node)
		time.AfterFunc(roundTrip, func() { _ = r.cloud.Detach(node, volume) })
		if took := timed(func() { r.mustDetach(node, volume) }); took > time.Second {
			r.Errorf("took %v", took)
		}
	})
}

func (r *rig) useClient(change func(*ec2.Options)) {
	driver, err := ebs.New(r.cloud.Client(change), nil)
	r.must(err)
	r.client = r.clientOf(driver)
}

// rewriteReplies passes every reply's body through edit.
func (r *rig) rewriteReplies(status int, edit func(string) string) {
	r.useClient(func(o *ec2.Options) {
		o.HTTPClient = smithyhttp.ClientDoFunc(func(request *http.Request) (*http.Response, error) {
			response, err := r.cloud.RoundTrip(request)
			if err != nil {
				return nil, err
			}
			body, err := io.ReadAll(response.Body)
			response.StatusCode, response.Body = status, io.NopCloser(strings.NewReader(edit(string(body))))
			return response, err
		})
	})
}

func TestBrokenRepliesAreNotAnswers(t *testing.T) {
	page := func(string) string { return "<html><body>Hello</body></html>" }
	for name, test := range map[string]struct {
		status int
		edit   func(string) string
	}{
		"Empty":        {200, func(string) string { return "" }},
		"Text":         {200, func(string) string { return "OK" }},
		"WebPage":      {200, page},
		"WebPage400":   {400, page},
		"WebPage502":   {502, page},
		"CutInATag":    {200, func(body string) string { return body[:len(body)*2/3] }},
		"CutAtTheList": {200, func(body string) string { return strings.Split(body, "<item>")[0] }},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, ebssim.Options{}, func(r *rig) {
				node := r.node()
				volume := r.attached(node)
				r.rewriteReplies(test.status, test.edit)
				r.wantErr(r.verify(node, volume).Err, nil, backoff.Transient)
				r.wantErr(r.detach(r.ctx, node, volume).Err, nil, backoff.Transient)
			})
		})
	}
}

func TestUnknownAttachmentStateIsAnError(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		node := r.node()
		volume := r.attached(node)
		r.rewriteReplies(200, strings.NewReplacer(">attached<", ">migrating<").Replace)
		if got := r.verify(node, volume).Volumes[volume]; got.State != volumes.Unknown || !strings.Contains(fmt.Sprint(got.Err), "migrating") {
			r.Errorf("got %v with error %v", got.State, got.Err)
		}
	})
}

func TestVolumeHeldByAService(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		holder, node := r.node(), r.node()
		const task = "arn:aws:ecs:us-east-1:123456789012:task/a"
		r.rewriteReplies(200, strings.NewReplacer("<instanceId>"+string(holder)+"</instanceId>", "<associatedResource>"+task+"</associatedResource>").Replace)
		r.wantHeldBy(r.attach(r.ctx, node, r.attached(holder)).Err, task)
	})
}

func TestSDKRetriesAreOff(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		r.useClient(func(o *ec2.Options) { o.Retryer, o.RetryMaxAttempts = retry.NewAdaptiveMode(), 50 })
		node, volume := r.node(), r.volume()
		for _, action := range []string{ebssim.DescribeInstances, ebssim.DescribeVolumes, ebssim.AttachVolume, ebssim.DetachVolume} {
			r.faultNth(action, 1, volumestest.Fault{Kind: volumestest.Unavailable})
			r.mustAttach(node, volume)
			r.mustDetach(node, volume)
		}
		if r.cloud.SDKRetries() != 0 {
			r.Errorf("the SDK retried %d times", r.cloud.SDKRetries())
		}
	})
}

func TestMissingCredentialsAreBlocked(t *testing.T) {
	simulate(t, ebssim.Options{}, func(r *rig) {
		r.useClient(func(o *ec2.Options) {
			o.Credentials = aws.CredentialsProviderFunc(func(context.Context) (aws.Credentials, error) {
				return aws.Credentials{}, errors.New("no role is set")
			})
		})
		err := r.verify(r.node()).Err
		if r.wantErr(err, nil, backoff.Blocked); !strings.Contains(fmt.Sprint(err), "no role is set") {
			r.Errorf("got %v", err)
		}
	})
}
