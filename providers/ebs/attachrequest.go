package ebs

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/ec2"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// usableCards returns the EBS cards that may still take the volume. The first data
// volume has none to be balanced with, so the instance's type is not asked for it.
func (w *attach) usableCards(ctx context.Context) []int32 {
	cards := []int32{w.options.CardIndex}
	mayNeedAnother := len(w.fullCards) > 0 || w.slots.others(w.instance, w.volume) > 1
	if w.options.CardIndex == 0 && mayNeedAnother {
		size, _ := w.instanceType(ctx, w.gate, w.instance.size)
		count := size.cards
		if len(w.fullCards) > 0 {
			count = max(count, 2) // Without an answer, a full card still shows that there is a second.
		}
		for card := int32(1); card < count; card++ {
			cards = append(cards, card)
		}
	}
	return slices.DeleteFunc(cards, func(card int32) bool { return slices.Contains(w.fullCards, card) })
}

// sendAttach sends AttachVolume, and acts on EC2's answer.
func (w *attach) sendAttach(ctx context.Context, v *volume) error {
	if w.inUseRefusals == maxInUseRefusals {
		return &volumes.HeldError{Cause: w.inUse}
	}
	if card := w.options.CardIndex; card > 0 {
		size, _ := w.instanceType(ctx, w.gate, w.instance.size) // Without an answer, EC2 decides.
		if err := size.checkCard(w.instance.size, card); err != nil {
			w.doubtType(w.instance.size, err)
			return err
		}
	}
	cards := w.usableCards(ctx)
	if len(cards) == 0 {
		return volumes.NewError(volumes.ErrNodeFull, "every EBS card is full; "+remedyNodeFull, nil)
	}
	own, others := w.change.CSI.RecordedDevices()
	at, err := w.slots.reserve(w.instance, slotRequest{
		volume: w.volume, device: w.options.Device, recorded: own, excluded: others, cards: cards, shared: w.change.Shared,
	})
	if err != nil && w.instanceAt.Before(w.began) {
		return errReadAgain
	} else if err != nil {
		return err
	}
	input := &ec2.AttachVolumeInput{VolumeId: &w.volume, InstanceId: &w.node, Device: &at.device}
	if at.card != 0 {
		input.EbsCardIndex = &at.card
	}
	var patience time.Duration
	if w.mustNotShare(v) {
		patience = maxExclusiveWait
	}
	var began time.Time
	sent, err := w.send(ctx, request{action: attachVolume, patience: patience, do: func(ctx context.Context) (string, error) {
		w.history.record(w.node, w.volume, recentWrite{})
		out, err := w.client.AttachVolume(ctx, input, callOptions)
		if err != nil {
			return "", err
		}
		began = aws.ToTime(out.AttachTime)
		return string(out.State), nil
	}})
	if mayRefuseDevice(err) {
		// While the name is still reserved, so that no other attach picks it in between.
		w.slots.quarantine(w.node, at.device)
	}
	w.slots.unreserve(w.node, at.device, err == nil || errors.Is(err, volumes.ErrUnconfirmed))
	w.inUse, w.lastHolders = nil, nil

	code := codeOf(err)
	switch notFound := code == codeVolumeNotFound || code == codeInstanceNotFound; {
	case err == nil:
		w.attachingSince = sent
		return w.await(ctx, sent, at.device, began)
	case code == codeVolumeInUse:
		w.inUse = err
		w.inUseRefusals++
		w.expectStaleReads()
	case code == codeCardFull, isNoSuchCard(err):
		if w.fullCards = append(w.fullCards, at.card); len(w.usableCards(ctx)) == 0 {
			return err
		}
	case mayRefuseDevice(err):
		return w.afterDeviceRefusal(ctx, at.device, err)
	case code == codeNotPermitted && w.isBeingModified(ctx, err):
		return backoff.Mark(err, backoff.Conflict)
	case code == codeNodeFull && v.multiAttach && !w.limitRechecked:
		w.limitRechecked = true // The limit may be the volume's, reached since the read.
	case notFound && w.retryStaleRead():
		// A read has just shown it, so it may be too new for the request to find.
	default:
		return err
	}
	return errReadAgain
}

// afterDeviceRefusal has another name tried, unless the name was not the trouble.
func (w *attach) afterDeviceRefusal(ctx context.Context, device string, refusal error) error {
	if w.options.Device != "" {
		if isDeviceInUse(refusal) || w.showsDevice(ctx, device) {
			return backoff.Mark(refusal, backoff.Conflict)
		}
		return refusal
	}
	// A message that is the same for two names, and speaks of no device, is about something else.
	_, message := apiError(refusal)
	repeated := w.refusedNames > 0 && message == w.lastRefusal
	if repeated && !namesDevice(refusal) {
		return refusal
	}
	w.lastRefusal = message
	if w.refusedNames++; w.refusedNames == maxRefusedNames {
		return backoff.Mark(refusal, backoff.Conflict)
	}
	return errReadAgain
}

// showsDevice reports whether a new read of the instance has a volume at the device.
func (w *attach) showsDevice(ctx context.Context, device string) bool {
	return w.readInstance(ctx) == nil && w.instance != nil && w.instance.hasDevice(device)
}

// isBeingModified reports whether a modification, which soon ends, explains a refusal.
func (w *attach) isBeingModified(ctx context.Context, refusal error) bool {
	return isModifying(refusal) || w.readModifying(ctx, w.gate, []string{w.volume})[w.volume].Value
}
