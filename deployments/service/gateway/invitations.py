"""The join request, until its users import it from the feed's messages."""

from deployments.service.feed.messages import JoinRequest

Invitation = JoinRequest
