"""Deals the 9,105 patients of the SUPPORT study out to ten tables, for a simulation."""

from SurvSet.data import SurvLoader

HOSPITALS = 10
DAYS = 180  # Every survivor was followed for longer than this, so the outcome is known for all.

if __name__ == "__main__":
    table = SurvLoader().load_dataset("support2")["df"].drop(columns="fac_num_co")
    table = table.rename(columns=lambda name: name.removeprefix("num_").removeprefix("fac_"))
    table["id"], table["died"] = table.pid, ((table.event == 1) & (table.time <= DAYS)).astype(int)
    for number, own in table.groupby(table.pid % HOSPITALS):
        own.to_csv(f"hospital-{number}.csv", index=False)
