"""Results as rows and sentences of plain text, which the terminal and each kind of report then escape."""

from farm.results.layout.comparisons import comparison_headline as comparison_headline
from farm.results.layout.comparisons import comparison_notes as comparison_notes
from farm.results.layout.comparisons import comparison_table as comparison_table
from farm.results.layout.comparisons import skipped_reason as skipped_reason
from farm.results.layout.comparisons import verdict_name as verdict_name
from farm.results.layout.durations import TRACES as TRACES
from farm.results.layout.durations import sustained_note as sustained_note
from farm.results.layout.durations import sustained_notes as sustained_notes
from farm.results.layout.histories import history_table as history_table
from farm.results.layout.histories import runs_table as runs_table
from farm.results.layout.histories import step_notes as step_notes
from farm.results.layout.ranked import ranking_headline as ranking_headline
from farm.results.layout.ranked import ranking_table as ranking_table
from farm.results.layout.runs import Table as Table
from farm.results.layout.runs import failure as failure
from farm.results.layout.runs import job_name as job_name
from farm.results.layout.runs import job_title as job_title
from farm.results.layout.runs import mark_notes as mark_notes
from farm.results.layout.runs import measurements_note as measurements_note
from farm.results.layout.runs import results_table as results_table
from farm.results.layout.runs import run_headline as run_headline
from farm.results.layout.runs import run_name as run_name
from farm.results.layout.runs import sampling_note as sampling_note
from farm.results.layout.runs import sampling_notes as sampling_notes
from farm.results.layout.runs import warning_notes as warning_notes
from farm.results.layout.runs import work as work
