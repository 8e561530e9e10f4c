"""Figures as a Markdown table, ready for the guarantees page."""

SHOWN = 20


def print_table(columns):
    rows = dict.fromkeys(name for figures in columns.values() for name in figures)
    print(f"| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for row in rows:
        print(f"| {row} | {' | '.join(figures.get(row, '') for figures in columns.values())} |")


def print_verdict(problems_by_database):
    """Gives the exit status."""
    print()
    for database, problems in problems_by_database.items():
        print(f"{database}: {f'FAILED, {len(problems)} problems' if problems else 'passed'}")
        for problem in problems[:SHOWN]:
            print(f"  {problem}")
    return int(any(problems_by_database.values()))
