"""Importing this module calls `use_checkpoints`. It is the value for verl's `external_lib`."""

from stepwell.integrations.verl.engines import use_checkpoints

use_checkpoints()
