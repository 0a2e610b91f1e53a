"""The way of a gradient from `scale_loss` to the step, which both engines share."""
