package azuredisk_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/internal/sim/azuresim"
	"github.com/attachkit/attachkit/volumes"
)

// wantCode checks that err still reaches the SDK's error, and leaks no signed URL.
func (r *rig) wantCode(err error, code string) {
	r.Helper()
	if sdk, ok := errors.AsType[*azcore.ResponseError](err); !ok || sdk.ErrorCode != code || strings.Contains(err.Error(), "signature") {
		r.Errorf("error %v does not wrap the SDK's %q", err, code)
	}
}

func TestRefusedWritesAreClassified(t *testing.T) {
	const (
		throttled, conflict, transient = backoff.Throttled, backoff.Conflict, backoff.Transient
		blocked, permanent             = backoff.Blocked, backoff.Permanent
	)
	unclear := volumes.ErrUnconfirmed
	for _, test := range []struct {
		status        int
		code, message string
		class         backoff.Class
		sentinel      error
	}{
		{429, "OperationNotAllowed", "", throttled, nil},
		{429, "SubscriptionRequestsThrottled", "", throttled, nil},
		{429, "TooManyRequests", "", throttled, nil},
		{429, "RetryableErrorDueToAnotherOperation", "", conflict, nil},
		{409, "Conflict", "conflict with a concurrent request", conflict, nil},
		{409, "AttachDiskWhileBeingDetached", "", conflict, nil},
		{412, "PreconditionFailed", "", conflict, nil},
		{409, "OperationPreempted", "", conflict, nil},
		{409, "OperationNotAllowed", "Another operation is in progress", conflict, nil},
		{409, "OperationNotAllowed", "The VM is changing power state", conflict, nil},
		{400, "InvalidParameter", "A disk at LUN 0 already exists", conflict, nil},
		{400, "InvalidParameter", "Two disks have the same LUN", conflict, nil},
		{409, "ResourceUpdateBlockedOnPlatformUpdate", "", conflict, nil},
		{409, "DataDisksForceDetached", "", conflict, nil},
		{409, "ConflictingUserInput", "It is already owned by VM 'x'", conflict, volumes.ErrAttachedElsewhere},
		{409, "ConflictingUserInput", "It is already attached to VM 'x'", conflict, volumes.ErrAttachedElsewhere},
		{409, "OperationNotAllowed", "The maximum number of data disks is 0.", blocked, volumes.ErrNodeFull},
		{409, "OperationNotAllowed", "The maximum number of data disks was reached.", blocked, volumes.ErrNodeFull},
		// The VM and the disk are both there when read, so none of these is a verdict.
		{404, "NotFound", "", conflict, nil},
		{404, "ResourceNotFound", "", conflict, nil},
		{404, "ResourceGroupNotFound", "", conflict, nil},
		{404, "ParentResourceNotFound", "", conflict, nil},
		{404, "VMNotFound", "", conflict, nil},
		{400, "InvalidParameter", "0 is not an active Virtual Machine Scale Set VM instanceId", conflict, nil},
		{409, "OperationNotAllowed", "The VM is marked for deletion", conflict, nil},
		{409, "OperationNotAllowed", "Disk {disk} is marked for deletion", permanent, volumes.ErrVolumeNotFound},
		{408, "", "", transient, unclear},
		{500, "InternalOperationError", "", transient, unclear},
		{502, "", "", transient, unclear},
		{503, "ServiceUnavailable", "", transient, unclear},
		{504, "GatewayTimeout", "", transient, unclear},
		{409, "DiskPreparationError", "", transient, unclear},
		{409, "DiskProcessingError", "", transient, unclear},
		{409, "InternalExecutionError", "", transient, unclear},
		{409, "RetryableError", "", transient, unclear},
		{409, "DiskServiceInternalError", "", transient, unclear},
		{409, "AttachDisksToVMFailed", "", transient, unclear},
		{400, "InvalidParameter", "Bad ID", permanent, nil},
		{400, "BadRequest", "Wrong zone", permanent, nil},
		{409, "OperationNotAllowed", "No", permanent, nil},
		{401, "InvalidAuthenticationToken", "", blocked, nil},
		{401, "ExpiredAuthenticationToken", "", blocked, nil},
		{403, "AuthorizationFailed", "", blocked, nil},
		{403, "LinkedAuthorizationFailed", "", blocked, nil},
		{403, "RequestDisallowedByPolicy", "", blocked, nil},
		{409, "ScopeLocked", "", blocked, nil},
	} {
		simulate(t, setup{client: volumes.Options{MaxAttempts: 1}}, func(r *rig) {
			node, id := r.node(), r.volume()
			message := strings.ReplaceAll(test.message, "{disk}", string(id))
			r.refuse(azuresim.OpInstanceAction, azuresim.Error{Status: test.status, Code: test.code, Message: message})
			err := r.attach(node, id).Volume(node, id).Err
			r.Logf("%d %s %q", test.status, test.code, test.message)
			r.wantErr(err, test.sentinel, test.class)
			r.wantCode(err, test.code)
			for _, other := range []error{unclear, volumes.ErrNodeNotFound, volumes.ErrVolumeNotFound} {
				if errors.Is(err, other) != errors.Is(test.sentinel, other) {
					r.Errorf("error %v matches %v", err, other)
				}
			}
		})
	}
}

func TestOnlyAzuresWordMakesANodeGone(t *testing.T) {
	for _, test := range []struct {
		refusal azuresim.Error
		gone    bool
	}{
		{azuresim.Error{Status: 404, Code: "NotFound"}, true},
		{azuresim.Error{Status: 404, Code: "ResourceNotFound"}, true},
		{azuresim.Error{Status: 404, Code: "ResourceGroupNotFound"}, true},
		{azuresim.Error{Status: 404, Code: "ParentResourceNotFound"}, true},
		{azuresim.Error{Status: 404, Code: "VMNotFound"}, true},
		{azuresim.Error{Status: 400, Code: "InvalidParameter", Message: "0 is not an active Virtual Machine Scale Set VM"}, true},
		{azuresim.Error{Status: 404}, false},
		{azuresim.Error{Status: 404, Code: "SubscriptionNotFound"}, false},
		{azuresim.Error{Status: 500, Code: "NotFound"}, false},
		{azuresim.Error{Status: 400, Code: "InvalidParameter", Message: "not found"}, false},
	} {
		simulate(t, setup{}, func(r *rig) {
			node := r.node()
			id := r.attached(node, 1)[0]
			r.refuse(azuresim.OpGetInstance, test.refusal)
			got := r.verify(ask(node, id)).Nodes[node]
			if (got.State == volumes.NodeGone) != test.gone || (got.Err == nil) != test.gone || got.Volumes[id].State == volumes.Detached {
				r.Errorf("%+v gives %+v", test.refusal, got)
			}
		})
	}
}
