"""The PC's side of the board link: framing, sessions, replay, capture, and an emulated board."""
