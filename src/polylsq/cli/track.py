"""`polylsq track`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import polylsq as pls
from polylsq import io
from polylsq.cli import console, options, sequence
from polylsq.cli.options import (
    OptionalFloat,
    OptionalInt,
    OptionalPath,
    OptionalText,
    define_option,
)
from polylsq.cli.outputs import CommandOutputs
from polylsq.cli.pipe import Pipe
from polylsq.cli.sequence import Results, SeriesData, Span, Unit, Window

Files = Annotated[
    list[str], options.define_file_argument("Tables, globs, directories, or - to follow stdin.")
]
Degree = Annotated[OptionalInt, define_option("-d", "--degree", metavar="N", help="0 to 8 (2).")]
HalfLife = Annotated[
    OptionalText,
    define_option(metavar="AGE", help="A weight halves at this age: 2.5 or 10s."),
    io.parse_number,
]
ProcessNoise = Annotated[
    OptionalText,
    define_option(metavar="Q", help="A Kalman filter's spectral density, with --sigma; or auto."),
    io.parse_number,
]
Gate = Annotated[
    OptionalFloat,
    define_option(metavar="P", help="Reject outliers; the acceptance probability: 0.999."),
]
Ahead = Annotated[
    OptionalText,
    define_option(metavar="TIME", help="Predict each state this long after its row."),
    io.parse_number,
]
Save = Annotated[
    OptionalPath, define_option(metavar="OUT", help="Save the tracker, to resume it later.")
]
Resume = Annotated[
    OptionalPath, define_option(metavar="SAVED", help="Resume a saved tracker, with its options.")
]


@dataclass(frozen=True)
class TrackerSettings:
    heading = "Tracker"

    degree: Degree = None
    half_life: HalfLife = None
    window: Window = None
    span: Span = None
    process_noise: ProcessNoise = None
    gate: Gate = None
    fractions: options.Fractions = None
    bound: options.Bound = None
    unit: Unit = None
    ahead: Ahead = None


@dataclass(frozen=True)
class TrackResults(Results):
    save: Save = None
    resume: Resume = None


def track(
    files: Files,
    data: SeriesData,
    settings: TrackerSettings,
    results: TrackResults,
    read_group: options.ReadGroup,
    threads: options.Threads = None,
) -> None:
    """Estimate the value and its derivatives at each row, from the rows up to it.

    The rows are written with the columns state0, state1..., stderr0, stderr1... and status
    added. Repeat -y for each axis. With - as the file, each line is processed as it arrives.
    """
    with console.exit_on_error():
        files = io.expand_paths(files)
        if results.resume and not results.resume.is_file():
            raise pls.DataError(f"{results.resume} is not a file; give one written by track --save")
        inputs = [*files, str(results.resume)] if results.resume else files
        outputs = results.create_outputs(inputs, results.save)
        with outputs.lock_saved_file(is_tracker=True):
            if data.by and (results.save or results.resume):
                raise ValueError("a saved tracker follows one target, so --by is not supported")
            command = _TrackCommand(data, settings, results, read_group, outputs)
            pipe = Pipe() if files == ["-"] else None
            if pipe and pls.Tracker.can_follow(pipe.peek()):
                command.follow_pipe(pipe, threads)
            elif results.save or results.resume:
                command.update_from_files(files, threads)
            else:
                command.track_files(files, threads)


@dataclass(frozen=True)
class _TrackCommand:
    data: SeriesData
    settings: TrackerSettings
    results: TrackResults
    read_group: options.ReadGroup
    outputs: CommandOutputs

    def track_files(self, files: list[str], threads: int | None) -> None:
        table = self.read_group.open_table(files, self.data.missing_codes)
        keywords = self._get_data_keywords() | options.build_keywords(self.settings)
        with console.print_reader_notes(table):
            result = pls.track(data=table, threads=threads, **keywords)
        with self.outputs:
            self.results.write_result(result, table, self.outputs)

    def update_from_files(self, files: list[str], threads: int | None) -> None:
        tracker, keywords = self._create_tracker()
        read_options = tracker.read_options | self._get_read_options()
        codes = read_options.pop("missing_values", ())
        table = options.ReadGroup(**read_options).open_table(files, codes)
        with console.print_reader_notes(table):
            result = tracker.update_many(data=table, threads=threads, **keywords)
        with self.outputs:
            self.results.write_result(result, table, self.outputs, allows_empty=True)
            self._save_tracker(tracker)

    def follow_pipe(self, pipe: Pipe, threads: int | None) -> None:
        (tracker, keywords), results, output_error = self._create_tracker(), self.results, None
        with pipe.handle_signals(), self.outputs:
            stream = tracker.follow(
                pipe.read_chunks(),
                threads=threads,
                name="standard input",
                on_warning=sequence.print_warning,
                keep_rows=bool(results.plot),
                **keywords | self._get_read_options(),
            )
            for message in stream.notes:
                console.print_note(message)
            try:
                if results.table_path:
                    self.outputs.write_rows(results.table_path, stream)
                for _ in stream:  # without a table, the stream must still be consumed
                    pass
                sequence.print_status_counts(stream.status_counts)
            except OSError as error:
                if results.table_path != Path("-"):
                    raise
                output_error = error  # standard output is closed, but the tracker is still saved
            self._save_tracker(tracker)
            if results.plot and (track := stream.to_track()).status_counts:
                self.outputs.write_figure(results.plot, track.plot(pyplot=False))
        if output_error:
            raise output_error
        if stream.status_counts["unreadable"]:
            raise SystemExit(console.EXIT_DATA_ERROR)

    def _create_tracker(self) -> tuple[pls.Tracker, dict[str, Any]]:
        """The new or resumed tracker, and the keywords for updating it."""
        tracker_options, keywords = options.build_keywords(self.settings), self._get_data_keywords()
        keywords["ahead"] = tracker_options.pop("ahead", None)
        if not (path := self.results.resume):
            return pls.Tracker(**tracker_options), keywords
        if not isinstance(tracker := pls.load(path), pls.Tracker):
            raise pls.DataError(f"{path} holds a fit, not a tracker; create one with track --save")
        tracker.configure(**tracker_options)
        return tracker, keywords

    def _get_data_keywords(self) -> dict[str, Any]:
        """Only the given options, so that a resumed tracker supplies the others."""
        keywords = self.data.to_keywords() | {"missing": self.data.missing}
        keywords["t"], keywords["z"] = keywords.pop("x"), keywords.pop("y")
        return {name: value for name, value in keywords.items() if value is not None}

    def _get_read_options(self) -> dict[str, Any]:
        codes = {"missing_values": self.data.missing_codes} if self.data.missing_codes else {}
        return options.build_keywords(self.read_group) | codes

    def _save_tracker(self, tracker: pls.Tracker) -> None:
        if self.results.save:
            self.outputs.save_result(self.results.save, tracker)
