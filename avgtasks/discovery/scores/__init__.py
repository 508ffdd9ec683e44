"""Tying checkpoints to logged scores, as functions of plain data: no store, no tracker."""
