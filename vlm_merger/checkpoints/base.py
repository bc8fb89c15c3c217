from vlm_merger.checkpoints.record import Base

is_in = Base.is_in
