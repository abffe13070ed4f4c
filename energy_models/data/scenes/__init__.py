"""Generated scenes of coloured shapes, in which objects are the same or different."""
